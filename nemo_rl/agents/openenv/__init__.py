"""An agent that plays an OpenEnv server's environment."""

from nemo_rl.agents.openenv.episode import play

__all__ = ["play"]
