"""The messages of the pool's API. Unknown fields are ignored, so that either side can be the newer."""
