"""Short scripts on the public interface, meant to be copied."""
