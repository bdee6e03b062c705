"""Finding the recipes, prompts and model configs that ship with the package."""

import glob
import re
from itertools import takewhile
from pathlib import Path

from nemo_rl.errors import UserError, closest, did_you_mean

_PACKAGE = Path(__file__).parents[1]
# A wheel holds examples/ inside the package, a checkout beside it.
_ROOT = _PACKAGE if (_PACKAGE / "examples").is_dir() else _PACKAGE.parent
CONFIGS = _ROOT / "examples" / "configs"
_WILDCARD = re.compile(r"[*?]|\[.+\]")


def locate(name: str) -> Path:
    """The file that a path in a recipe means. `examples/...` also finds the shipped file, from any folder."""
    path = Path(name).expanduser()
    if not path.exists() and is_shipped(name):
        return _ROOT / path
    return path


def is_shipped(name: str) -> bool:
    """Whether `locate` finds this in the package from any folder."""
    return Path(name).parts[:1] == ("examples",) and (_ROOT / name).exists()


def is_glob(name: str) -> bool:
    """A file whose own name has such characters is no glob."""
    return bool(_WILDCARD.search(name)) and not locate(name).exists()


def before_wildcards(name: str) -> str:
    """The folder that holds all of a glob's files. Any other name is returned as it is."""
    if not is_glob(name):
        return name
    return str(Path(*takewhile(lambda part: not _WILDCARD.search(part), Path(name).parts)))


def files_at(name: str) -> list[str]:
    """The file at a path, or the files that a glob matches, in no order. `**` matches any depth of folders."""
    path = str(locate(name))
    found = glob.glob(re.sub(r"\*\*(?=[^/*])", "**/*", path), recursive=True) if is_glob(name) else [path]  # noqa: PTH207  # this one skips hidden files
    return [file for file in set(found) if Path(file).is_file()]


def find_recipe(name: str, beside: Path = Path()) -> Path:
    """Finds a recipe by its path, by a path under examples/configs/, or by a shipped recipe's bare name."""
    shipped = {path.stem: path for path in CONFIGS.rglob("*.yaml")}
    for path in (beside / Path(name).expanduser(), locate(name), CONFIGS / name):
        if path.is_file():
            return path
    stem = name.removesuffix(".yaml")
    if stem in shipped:
        return shipped[stem]
    listing = f"Give a YAML file or one of: {', '.join(sorted(shipped))}."
    raise UserError(f"{name}: no such recipe.\n  {did_you_mean(closest(Path(stem).name, shipped), listing)}")
