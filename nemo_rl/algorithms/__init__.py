"""The online loop and the offline loop, and what they are handed."""
