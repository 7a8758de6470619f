"""Codecs, their kernels, and the exchanges in which compressed gradients travel."""
