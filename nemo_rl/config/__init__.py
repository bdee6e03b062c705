"""Recipes: YAML files and command-line overrides become one frozen, checked `Config`."""

from nemo_rl.config.recipe import load_config
from nemo_rl.config.schema import Config

__all__ = ["Config", "load_config"]
