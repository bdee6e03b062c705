"""Everything that can be known of a recipe without a GPU, torch or weights."""
