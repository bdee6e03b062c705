"""The policy, which is the model being trained, on megatron-core."""
