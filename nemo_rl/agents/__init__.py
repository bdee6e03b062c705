"""Training agents that speak the OpenAI or Anthropic API: their endpoint, their tokens and their processes."""
