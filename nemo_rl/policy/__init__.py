"""The model being trained, on megatron-core."""
