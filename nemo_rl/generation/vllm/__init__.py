"""vLLM, the production engine."""
