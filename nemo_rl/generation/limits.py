"""What a client may ask of an engine, which would fail on a request beyond these limits."""

STOP_TOKENS = 128
STOP_STRINGS = 4
STOP_CHARACTERS = 256
TEMPERATURE = 2
