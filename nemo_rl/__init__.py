"""Reinforcement-learning post-training for very large sparse language models."""
