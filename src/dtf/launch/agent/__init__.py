"""The supervisor on each machine, which starts its ranks and relays their output."""
