"""One file a family: its config as an architecture, and the table of its tensors."""
