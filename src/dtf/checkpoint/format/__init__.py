"""The files of a checkpoint: safetensors and a manifest."""
