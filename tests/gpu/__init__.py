"""The tests that need a GPU. Several NCCL ranks share one, if there is no more. `make gpu-check` runs them all.

They import only what a bare GPU machine has. `make test-long` runs most of them on the CPU too.
"""
