"""What one key, or one request, may ask for. docs/lora.md states these; the recipe limits rank and tokens."""

REQUEST_BYTES = 16 << 20
QUEUED_REQUESTS, QUEUED_BYTES = 4096, 256 << 20  # per key, for training and for sampling each
SAMPLES_AT_ONCE = 1024  # responses to one request, and to all that are running
LABEL_CHARACTERS = 16 << 10  # a checkpoint's user_metadata

SESSIONS, ADAPTERS, CHECKPOINTS = 1024, 64, 4096  # per key
SAMPLERS = 65_536  # per session
SNAPSHOTS = 8  # unnamed sampler weights of one adapter

IDLE_SECONDS = 30 * 60  # until a silent session ends, and until a result is forgotten
TTL_SECONDS = range(3600, 3653 * 86_400 + 1)
