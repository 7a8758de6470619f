"""A lent machine."""
