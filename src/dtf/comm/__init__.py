"""The world of ranks and its collectives."""
