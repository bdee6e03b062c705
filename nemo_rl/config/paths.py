"""Finding the recipes, prompts and model configs that ship with the package."""

from pathlib import Path

from nemo_rl.errors import UserError, closest, did_you_mean

_PACKAGE = Path(__file__).parents[1]
# A wheel holds examples/ inside the package, a checkout beside it.
_ROOT = _PACKAGE if (_PACKAGE / "examples").is_dir() else _PACKAGE.parent
CONFIGS = _ROOT / "examples" / "configs"


def locate(name: str) -> Path:
    """A path as a recipe gives it. `examples/...` also finds the shipped file, from any folder."""
    path = Path(name).expanduser()
    if not path.exists() and path.parts[:1] == ("examples",) and (_ROOT / path).exists():
        return _ROOT / path
    return path


def find_recipe(name: str, beside: Path = Path()) -> Path:
    """A path, a path under examples/configs/, or a shipped recipe's bare name."""
    shipped = {path.stem: path for path in CONFIGS.rglob("*.yaml")}
    for path in (beside / Path(name).expanduser(), locate(name), CONFIGS / name):
        if path.is_file():
            return path
    stem = name.removesuffix(".yaml")
    if stem in shipped:
        return shipped[stem]
    remedy = did_you_mean(
        closest(Path(stem).name, shipped), f"Give a YAML file or one of: {', '.join(sorted(shipped))}."
    )
    raise UserError(f"{name}: no such recipe.\n  {remedy}")
