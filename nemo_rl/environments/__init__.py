"""Rewards, tools and turns: the shipped ones, and the running of any."""

from nemo_rl.environments.attempt import Attempt, Reply, ToolCall

__all__ = ["Attempt", "Reply", "ToolCall"]
