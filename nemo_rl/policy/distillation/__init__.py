"""On-policy distillation: frozen teachers in the policy's processes, and their log-probabilities."""
