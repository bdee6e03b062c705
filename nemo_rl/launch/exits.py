"""The exit statuses of `nemo-rl node` after which a launcher starts the nodes again. Any other is final."""

NODE_LOST = 69  # EX_UNAVAILABLE: a node died, or never joined
PAUSED = 75  # EX_TEMPFAIL: the run saved at its time limit, and --runs allows another attempt
STOPPED = 143  # SIGTERM
RETRIED = (NODE_LOST, PAUSED, STOPPED)
