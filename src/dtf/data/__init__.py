"""Which samples each step and rank gets, and how they are loaded."""
