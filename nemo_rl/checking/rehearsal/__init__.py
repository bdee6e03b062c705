"""A recipe in miniature, on CPU ranks or on the GPUs at hand."""
