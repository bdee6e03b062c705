"""The training API of the tinker SDK, for many adapters on one base model."""
