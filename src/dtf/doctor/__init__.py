"""`dtf doctor`: checks of one host, and of several together. Never loads torch, so it works where torch does not."""
