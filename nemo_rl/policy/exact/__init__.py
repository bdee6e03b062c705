"""Exact mode: layers whose values come from vLLM's kernels, and whose gradients are those of the ordinary layers."""
