"""Rewards: the shipped ones, and the running of any."""

from nemo_rl.environments.attempt import Attempt

__all__ = ["Attempt"]
