"""The embedded engine: a transformers model as an inference engine, for CPUs and for machines without vLLM."""
