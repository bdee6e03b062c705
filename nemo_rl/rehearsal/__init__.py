"""A recipe in miniature, on CPU ranks."""
