"""Checking that an agent can be started."""

import inspect
import os
import shutil
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from nemo_rl.agents.variables import NO_KEY, agent_variables
from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.functions import ImportFailed, checked_import


def check_agent(name: str, config: EnvConfig) -> None:
    if config.function:
        _check_function(f"env.{name}", config.function, config)
    elif config.command and not shutil.which(program := config.command[0]):
        remedy = "Name one on the PATH, or give the path of an executable file. A script needs its interpreter first."
        raise refuse(f"env.{name}.command", f"This machine has no program {program}.", remedy)


def _check_function(section: str, path: str, config: EnvConfig) -> None:
    function = _imported(key := f"{section}.function", path)
    remedy = f"Define it as async def agent(task, endpoint{', option=...' * bool(config.options)})."
    if inspect.isclass(function) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise refuse(key, "It is a class or a generator, which returns no reward.", remedy)
    try:
        names = list(inspect.signature(function).bind(None, None, **config.options).arguments)
    except (TypeError, ValueError) as error:
        given = f"a task, an endpoint and {section}.options" if config.options else "a task and an endpoint"
        raise refuse(key, f"It cannot be called with {given}: {error}.", remedy) from None
    if names[0] == "endpoint" or names[1:2] == ["task"]:
        raise refuse(key, "It is given the task first, and then the endpoint.", remedy)


def _imported(key: str, path: str) -> Callable[..., Any]:
    """The driver's own variables come first, since the module may also hold a reward that needs a real key."""
    try:
        return checked_import(key, path)
    except ImportFailed:
        # A module that makes its client at once needs the variables that its worker will have. Port 0 leads nowhere.
        with patch.dict(os.environ, agent_variables("http://127.0.0.1:0/v1", NO_KEY, "policy")):
            return checked_import(key, path)
