"""Ray: start-up, placement, workers and their liveness."""
