"""The page: one file, whose content security policy lets it load nothing and run only its own script."""

import base64
import gzip
import hashlib
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.files import write_whole
from nemo_rl.suites.dashboard.detail import detail
from nemo_rl.suites.dashboard.overview import overview
from nemo_rl.suites.dashboard.recipes import judge_recipes
from nemo_rl.suites.dashboard.sources import Summary

_SCRIPTS = ("elements", "labels", "charts", "grid", "faults", "overview", "signals", "samples", "recipe", "app")


def write_page(runs: Mapping[str, Sequence[Summary]], output: Path) -> dict[str, Any]:
    """Replaces `output` atomically, and returns the overview's data."""
    recipes = judge_recipes(runs)
    first_view = overview(recipes)
    style = _asset("style.css")
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    page = Template(_asset("page.html")).substitute(
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
        overview=_json(first_view).replace("<", "\\u003c"),
        recipes="\n".join(_packed(detail(recipe, len(recipes))) for recipe in recipes),
    )
    try:
        write_whole(output, page.encode())
    except OSError as error:
        raise UserError(f"{output}: it cannot be written.\n  {error.strerror}.\n  Choose another --output.") from None
    return first_view


def _asset(name: str) -> str:
    return files("nemo_rl.suites.dashboard").joinpath("assets", name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _json(data: dict[str, Any]) -> str:
    return json.dumps(data, separators=(",", ":"), allow_nan=False)


def _packed(data: dict[str, Any]) -> str:
    """A recipe's data, unpacked only when it is opened. Chromium reads an attribute twice as fast as a script."""
    text = base64.b64encode(gzip.compress(_json(data).encode(), compresslevel=6, mtime=0)).decode()
    return f'<data hidden class="recipe-data" value="{text}"></data>'
