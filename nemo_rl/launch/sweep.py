"""Hydra's sweeps: `a=1,2 b=range(3)` is six runs, each in folders of its own."""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from nemo_rl.checkpointing.branch import WRITTEN_FOLDERS
from nemo_rl.config import Config, load_config
from nemo_rl.config.override_parser import parse_override
from nemo_rl.config.overrides import spelled
from nemo_rl.config.secrets import with_references
from nemo_rl.errors import UserError

MAX_RUNS = 256
_WANDB_NAME = "logger.wandb.name"


@dataclass(frozen=True)
class Point:
    label: str  # such as lr=1e-06,seed=2, and fit for a folder's name; empty if nothing is swept
    overrides: tuple[str, ...]
    swept: tuple[str, ...] = ()  # the overrides that differ between the runs


def literal(key: str, text: str) -> str:
    """An override that gives `key` exactly this text."""
    return f"++{key}={quoted(text)}"


def quoted(text: str) -> str:
    inert = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(inert, Quote.single).with_quotes()


def points_of(recipe: str, overrides: Sequence[str]) -> list[Point]:
    points = expand(overrides)
    return _kept_apart(points, [load_config(recipe, point.overrides) for point in points]) if points[1:] else points


def own_names(config: Config) -> dict[str, str]:
    """By key, what a run must not share with another: the folders that it writes, and its name in W&B."""
    return {key: config.at(key) for key in (*WRITTEN_FOLDERS, _WANDB_NAME) if config.at(key)}


def expand(overrides: Sequence[str]) -> list[Point]:
    points = []
    for chosen in itertools.islice(itertools.product(*map(_choices, overrides)), MAX_RUNS + 1):
        swept = [text for text, typed in zip(chosen, overrides, strict=True) if text != typed]
        points.append(Point(_label(swept), chosen, tuple(swept)))
    if len(points) > MAX_RUNS:
        raise UserError(f"The sweep has more than {MAX_RUNS} runs.\n  Split it into parts.")
    return points


def _kept_apart(points: Sequence[Point], configs: Sequence[Config]) -> list[Point]:
    """Adds a run's label to its folders and its W&B name, unless the recipe already makes them differ."""
    names = list(map(own_names, configs))
    uses = Counter((key, Path(name)) for own in names for key, name in own.items())
    shared = {key for (key, _), count in uses.items() if count > 1}
    apart = []
    for point, own in zip(points, names, strict=True):
        labelled = (_with_label(key, name, point.label) for key, name in own.items() if key in shared)
        apart.append(replace(point, overrides=(*point.overrides, *labelled)))
    return apart


def _with_label(key: str, text: str, label: str) -> str:
    """A value from a variable stays `${oc.env:...}`, since this override is written to the job's script."""
    suffix = ("-" if key == _WANDB_NAME else "/") + label
    if (reference := with_references(text, key)) == text:
        return literal(key, text + suffix)
    return f"++{key}={spelled(reference + suffix)}"


def _choices(text: str) -> list[str]:
    override = parse_override(text)
    if not (override and override.is_sweep_override()):
        return [text]  # if it is wrong, the recipe's loader says so
    if re.search(r"=-?\d+,0\d+$", text):
        raise UserError(f"{text}: this would be two runs.\n  Write a number with a point, or quote each value.")
    if not (override.is_choice_sweep() or override.is_range_sweep()) or "GLOB" in str(override.value_type):
        raise UserError(f"{text}: this sweep has no list of values.\n  Write a,b,c or range(start,stop,step).")
    values = list(itertools.islice(override.sweep_string_iterator(), MAX_RUNS + 1))
    if not values or len(set(values)) < len(values):
        raise UserError(f"{text}: it has no value, or one twice.\n  Give each value once.")
    return [f"{override.get_key_element()}={value}" for value in values]


def _label(swept: Sequence[str]) -> str:
    text = ",".join(re.sub(r"^[^=]*[.+]", "", override) for override in swept)
    safe = re.sub(r"[^\w.,=+-]+", "_", text, flags=re.ASCII)[:100]
    return safe if safe == text else f"{safe}-{digest(text)}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:6]
