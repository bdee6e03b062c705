"""GRPO: the loop, and what it is handed."""
