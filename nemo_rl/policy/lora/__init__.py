"""LoRA: one adapter for a training run, or a pool of adapters for the server."""
