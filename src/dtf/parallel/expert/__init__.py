"""Expert parallelism: each rank holds some experts of a layer, and tokens travel to them (Lepikhin et al., 2020)."""
