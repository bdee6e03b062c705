"""transformers' own model as an engine, for CPUs and for machines without vLLM."""
