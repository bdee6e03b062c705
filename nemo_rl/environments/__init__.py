"""Rewards, tools and multi-turn environments: the shipped ones, and the code that runs any of them."""

from nemo_rl.environments.attempt import Attempt, Reply, ToolCall

__all__ = ["Attempt", "Reply", "ToolCall"]
