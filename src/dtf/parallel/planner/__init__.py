"""Choosing a layout: one pass over tensors that have no data, and a model of memory and time."""
