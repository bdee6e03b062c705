import logging
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)


def dashboard(
    folders: Annotated[list[Path], typer.Argument(help="Histories, runs' log folders, or folders above those.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("dashboard.html"),
    until: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m-%d"], help="Show the page as of this night.", show_default=False)
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep the open page up to date, until Ctrl-C.")] = False,
) -> None:
    """Write one self-contained HTML page that compares runs, and shows what broke in a suite's nights."""
    from nemo_rl.suites.dashboard.page import write_page
    from nemo_rl.suites.dashboard.sources import read_recipes
    from nemo_rl.suites.dashboard.watch import follow

    if output.suffix not in (".html", ".htm"):
        raise UserError(f"--output {output}: a browser would not open it as a page.\n  End its name with .html.")
    if watch and until:
        raise UserError("--watch shows what is new, and --until leaves that out.\n  Give only one of them.")
    if watch:
        follow(folders, output)
        return
    recipes = read_recipes(folders, until.date() if until else None)
    overview = write_page(recipes, output)
    if overview["has_history"] or overview["news"]:
        logger.info("%s.", overview["headline"]["text"])
    for item in (item for item in overview["news"] if item["kind"] != "ended"):
        first = item["first_bad"]
        commit = f", commit {first['commit'][:10]}" if first["commit"] else ""
        faults = "; ".join(f["name"] if f["kind"] in ("check", "signal") else f["kind"] for f in item["faults"])
        logger.info("Regression in %s since %s%s (%s).", item["recipe"], first["key"], commit, faults)
    runs, size = sum(map(len, recipes.values())), output.stat().st_size / 1e6
    logger.info("Wrote %s (recipes: %d, runs: %d, %.1f MB).", output, len(recipes), runs, size)
