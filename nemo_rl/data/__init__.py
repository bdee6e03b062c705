"""Data sets, prompts, their order, and packing."""
