"""What the pool's members and its host call."""
