"""Checkpoints on disk: their tensors, their folders, and export."""
