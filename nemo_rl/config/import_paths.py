"""A recipe names a user's function by an import path: `module.function`, or `path/to/file.py:function`."""

import importlib
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any


def absolute(path: str) -> str:
    """The import path in a form that a process with another working folder can use."""
    file, _, name = path.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{name}" if file.endswith(".py") else path


@cache
def import_function(path: str) -> Callable[..., Any]:
    module, _, name = path.rpartition(":" if ":" in path else ".")
    folder = Path.cwd()
    if module.endswith(".py"):
        file = Path(module).expanduser().resolve(strict=True)
        folder, module = file.parent, file.stem
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    loaded = importlib.import_module(module)
    if ".py:" in path and Path(loaded.__file__ or "") != file:
        raise ImportError(f"another module is already called {module}, so rename the file")
    found = getattr(loaded, name)
    return getattr(found, "__ray_actor_class__", found)  # NeMo-RL's environments are under @ray.remote
