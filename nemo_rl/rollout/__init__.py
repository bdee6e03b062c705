"""Generating and scoring: episodes, batches of groups, validation and rollout dumps."""
