"""`nemo-rl serve`: the training API of the tinker SDK, for many LoRA adapters on one base model."""
