"""The places where trials run: this machine, a batch scheduler, and a pool."""
