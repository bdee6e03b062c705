"""The page: one file, whose content security policy lets it run only its own script, and load nothing unless live."""

import base64
import gzip
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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

_STYLES = ("style", "compare")
_SCRIPTS = (
    *("elements", "labels", "charts", "grid", "faults", "overview", "signals", "samples", "recipe"),
    *("choice", "overlays", "answers", "compare", "place", "live", "app"),
)


@dataclass(frozen=True)
class PageData:
    overview: dict[str, Any]
    recipes: list[str]  # each one's detail, packed, which the page unpacks only when it is opened


def page_data(runs: Mapping[str, Sequence[Summary]]) -> PageData:
    recipes = judge_recipes(runs)
    first_view = overview(recipes) if recipes else {"recipes": []}
    return PageData(first_view, [_packed(detail(recipe, len(recipes))) for recipe in recipes])


def write_page(runs: Mapping[str, Sequence[Summary]], output: Path) -> dict[str, Any]:
    """Replaces `output` atomically, and returns the overview's data."""
    data = page_data(runs)
    write_output(output, page_text(data))
    return data.overview


def page_text(data: PageData, live: dict[str, str] | None = None) -> str:
    style = "\n".join(_asset(f"{name}.css") for name in _STYLES)
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    return Template(_asset("page.html")).substitute(
        style=style,
        script=script,
        style_source=_source(style),
        script_source=_source(script) + (" 'strict-dynamic'" if live else ""),
        overview=as_json(data.overview),
        live=as_json(live),
        # Chromium reads an attribute twice as fast as a script.
        recipes="\n".join(f'<data hidden class="recipe-data" value="{text}"></data>' for text in data.recipes),
    )


def write_output(path: Path, text: str) -> None:
    try:
        write_whole(path, text.encode(), durable=False)
    except OSError as error:
        raise UserError(f"{path}: it cannot be written.\n  {error.strerror}.\n  Choose another --output.") from None


def as_json(data: object) -> str:
    """Safe inside a script element."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _asset(name: str) -> str:
    return files("nemo_rl.suites.dashboard").joinpath("assets", name).read_text(encoding="utf-8")


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _packed(data: dict[str, Any]) -> str:
    return base64.b64encode(gzip.compress(as_json(data).encode(), compresslevel=6, mtime=0)).decode()
