"""Snapshots of a user's functions: rewards, steps, tools, episode runners, agents, losses and advantage estimators.

The Python files of a function's folder are copied, and all else is linked. The links keep
`Path(__file__).parent / "answers.json"` working, however large that file is.
"""

import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from itertools import islice
from pathlib import Path

from nemo_rl.agents.functions import check_agent
from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.environments.functions import check_custom_functions, check_step, checked_import
from nemo_rl.environments.rewards import rewards_of
from nemo_rl.launch.site import refuse_secret_in
from nemo_rl.launch.sweep import literal, quoted

MAX_ENTRIES = 10_000


@dataclass(frozen=True)
class UserFunction:
    key: str
    root: Path  # the folder that it is imported from
    entries: tuple[Path, ...]
    in_root: str | None  # file.py:function, if the recipe names a file; or a command's file.py

    def copy_to(self, destination: Path) -> None:
        for entry in self.entries:
            target = destination / entry.relative_to(self.root)
            target.parent.mkdir(parents=True, exist_ok=True)
            if _is_copied(entry):
                shutil.copyfile(entry, target)
                target.chmod(entry.stat().st_mode & 0o777 | 0o600)
            else:
                target.symlink_to(entry)


def _is_copied(entry: Path) -> bool:
    return entry.suffix == ".py" and entry.is_file()


def find_functions(config: Config) -> list[UserFunction]:
    """Checks the recipe's functions, and returns those that are not part of nemo_rl or another installed package."""
    for name in config.data.environments:
        check_step(name, config.env[name])
        rewards_of(name, config.env[name])
    check_custom_functions(config)
    for name, env in config.agents.items():
        if env.function:  # a command's program may be in the container alone
            check_agent(name, env)
    functions = [function for key, path in config.functions().items() if (function := _find(key, path))]
    scripts = {key: Path(word).resolve() for key, word in config.agent_scripts().items() if Path(word).is_file()}
    return functions + [_in_folder(key, file.parent, file.name) for key, file in scripts.items()]


def moved_overrides(config: Config, moved: dict[str, str]) -> list[str]:
    """The overrides that name the copies, given their paths by key.

    An agent is named again even if it stays, since a flattened recipe does not say that it came after an `env_name`.
    """
    commands = []
    for name, env in config.agents.items():
        if env.function:
            moved = {f"env.{name}.function": env.function} | moved
        else:  # as a whole, since the recipe may have it as one line
            words = [moved.get(f"env.{name}.command.{n}", word) for n, word in enumerate(env.command or ())]
            commands.append(f"++env.{name}.command=[{','.join(map(quoted, words))}]")
    return [literal(key, path) for key, path in moved.items() if key not in config.agent_scripts()] + commands


def _find(key: str, path: str) -> UserFunction | None:
    checked_import(key, path)
    if ".py:" in path:
        given, _, function = path.rpartition(":")
        file = Path(given).expanduser().resolve()
        root, in_root = file.parent, f"{file.name}:{function}"
    elif path.startswith("nemo_rl."):
        return None
    else:
        module = path.replace(":", ".").rpartition(".")[0]
        file = Path(sys.modules[module].__file__ or "").absolute()
        root, in_root = file.parents[module.count(".") + (file.stem == "__init__")], None
        if root.name in ("site-packages", "dist-packages"):
            return None
    return _in_folder(key, root, in_root)


def _in_folder(key: str, root: Path, in_root: str | None) -> UserFunction:
    entries = tuple(islice(_entries(root), MAX_ENTRIES + 1))
    if len(entries) > MAX_ENTRIES:
        cause = f"Its folder, {root}, has more than {MAX_ENTRIES} entries to snapshot."
        raise refuse(key, cause, "Move the function into a folder of its own.")
    for entry in filter(_is_copied, entries):
        refuse_secret_in(entry)
    return UserFunction(key, root, entries, in_root)


def _entries(root: Path) -> Iterator[Path]:
    elsewhere = [folder for folder in sys.path if Path(folder).resolve() != root.resolve()]
    for entry in root.iterdir():
        name = entry.name.removesuffix(".py")
        if name in ("nemo_rl", "__pycache__", "sitecustomize"):
            continue
        module = vars(loaded) if (loaded := sys.modules.get(name)) else {}
        is_imported = str(entry) in [*module.get("__path__", ()), module.get("__file__")]
        # Unlike exists(), glob() does not raise for a folder that may not be read.
        if not (is_imported or entry.suffix == ".py" or any(entry.glob("__init__.py"))):
            yield entry
        # The snapshot goes first on the path, where a stray random.py would hide the real one.
        elif is_imported or not (name in sys.stdlib_module_names or PathFinder.find_spec(name, elsewhere)):
            yield from _within(entry)


def _within(entry: Path) -> Iterator[Path]:
    if not entry.is_dir():
        yield entry
        return
    for child in entry.iterdir():
        if child.name != "__pycache__":
            holds_code = child.is_dir() and not child.is_symlink() and any(child.glob("*.py"))
            yield from _within(child) if holds_code else [child]
