"""Checking that an agent can be started."""

import inspect
import shutil

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.functions import checked_import


def check_agent(name: str, config: EnvConfig) -> None:
    if config.function:
        _check_function(f"env.{name}", config.function, config)
    elif config.command and not shutil.which(program := config.command[0]):
        remedy = "Name one on the PATH, or give the path of an executable file. A script needs its interpreter first."
        raise refuse(f"env.{name}.command", f"This machine has no program {program}.", remedy)


def _check_function(section: str, path: str, config: EnvConfig) -> None:
    function = checked_import(key := f"{section}.function", path)
    remedy = f"Define it as async def agent(task, endpoint{', option=...' * bool(config.options)})."
    if inspect.isclass(function) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise refuse(key, "It is a class or a generator, which returns no reward.", remedy)
    try:
        inspect.signature(function).bind(None, None, **config.options)
    except (TypeError, ValueError) as error:
        given = f"a task, an endpoint and {section}.options" if config.options else "a task and an endpoint"
        raise refuse(key, f"It cannot be called with {given}: {error}.", remedy) from None
