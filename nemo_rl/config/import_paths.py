"""A recipe names a user's function by an import path: `module.function`, or `path/to/file.py:function`."""

import hashlib
import importlib
import re
import sys
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any


def absolute(path: str) -> str:
    """The import path in a form that a process with another working folder can use."""
    file, _, name = path.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{name}" if file.endswith(".py") else path


@cache
def import_function(path: str) -> Callable[..., Any]:
    found = getattr(_import_module(path), re.split("[.:]", path)[-1])
    return getattr(found, "__ray_actor_class__", found)  # NeMo-RL's environments are under @ray.remote


def code_checksums(paths: Iterable[str]) -> dict[str, str]:
    """A checksum of each file that defines one of the user's functions, by the file's name."""
    modules = (module for module in map(_import_module, paths) if not module.__name__.startswith("nemo_rl."))
    files = (Path(module.__file__) for module in modules if module.__file__)
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest()[:12] for file in files}


def _import_module(path: str) -> ModuleType:
    module = path.rpartition(":" if ":" in path else ".")[0]
    folder = Path.cwd()
    if module.endswith(".py"):
        file = Path(module).expanduser().resolve(strict=True)
        folder, module = file.parent, file.stem
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    loaded = importlib.import_module(module)
    if ".py:" in path and Path(loaded.__file__ or "") != file:
        raise ImportError(f"another module is already called {module}, so rename the file")
    return loaded
