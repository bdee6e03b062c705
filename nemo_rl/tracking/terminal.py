"""Keeping a user's or a model's text from driving the terminal, or from showing a secret there."""

import re

from nemo_rl.config.secrets import concealed

# C0 and C1 controls except tabs and newlines, and the marks that reorder a line.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Control characters become their Python escapes, and secrets their references."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], concealed(text))
