"""The exact tokens of an agent's calls, as one tree for each episode. Start with `session.py`."""
