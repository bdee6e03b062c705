"""Every patch to megatron-core."""
