"""What every framework's loop does alike: when to save and to leave, and finding and writing checkpoints."""
