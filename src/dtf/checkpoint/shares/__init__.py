"""How the ranks divide a checkpoint into shares, and how those shares move between hosts."""
