import logging
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from nemo_rl.errors import RunError, UserError
from nemo_rl.suites.lists import Suite, find_checkout, list_files, read_suite

logger = logging.getLogger(__name__)

app = typer.Typer(no_args_is_help=True, help="List, price, run and collect the test suites of a checkout.")

_NAMES = "A list in tests/test_suites, such as nightly, or a list's path."
_HISTORY = Path("results/history")
SuiteName = Annotated[str, typer.Argument(metavar="SUITE", help=_NAMES)]
Only = Annotated[list[str] | None, typer.Option(help="Only scripts with such a name, as in '*-1n0g-*'. Repeatable.")]
History = Annotated[Path | None, typer.Option(help="The folder of past results.", show_default=str(_HISTORY))]
Junit = Annotated[Path | None, typer.Option(help="The JUnit XML file.", show_default="junit.xml in the run's folder")]
Wait = Annotated[bool, typer.Option("--wait", help="Wait for the cluster's jobs, and then collect them.")]


@app.command("list")
def list_(suite: Annotated[str | None, typer.Argument(help=_NAMES, show_default="all")] = None) -> None:
    """Show the scripts of each suite, and what they ask for."""
    root = find_checkout(Path())
    logger.info("\n\n".join(_table(read_suite(root, name)) for name in ([suite] if suite else list_files(root))))


@app.command()
def price(name: SuiteName, only: Only = None) -> None:
    """Show the most GPU-hours that a suite can take. Exits with 2 if that is over its budget."""
    suite = read_suite(find_checkout(Path()), name).only(only or [])
    logger.info(_table(suite))
    suite.require_within_budget()


@app.command()
def run(
    name: SuiteName,
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Overrides for every script.", show_default=False)
    ] = None,
    only: Only = None,
    submits: Annotated[
        bool, typer.Option("--submit", "--slurm", help="Send the scripts to the site profile's cluster.")
    ] = False,
    wait: Wait = False,
    site: Annotated[Path | None, typer.Option(help="The site profile, as for `nemo-rl submit`.")] = None,
    output: Annotated[Path, typer.Option(help="The run's folder is made in here.")] = Path("results/suites"),
    history: History = None,
    junit: Junit = None,
    night: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m-%d"], help="The day to file it under.", show_default="today")
    ] = None,
) -> None:
    """Run a suite and collect it. Exits with 1 if a script fails."""
    from nemo_rl.launch.site import load_site
    from nemo_rl.suites import local, manifest
    from nemo_rl.suites.jobs import checked_sites, submit_suite

    if not submits and (wait or site):
        raise UserError("--wait and --site apply only to a cluster.\n  Add --submit, or leave them out.")
    if submits and not wait and (history or junit):
        raise UserError("Without --wait nothing is collected.\n  Add it, or give --history and --junit to `collect`.")
    root = find_checkout(Path())
    suite = read_suite(root, name).only(only or [])
    if submits:
        profile = load_site(site)
        sites = checked_sites(root, suite, overrides or [], profile, output)
    else:
        local.require_one_node(suite.scripts)
    folder = manifest.begin(root, suite, output, night.date() if night else None)
    logger.info("%s takes at most %s GPU-hours. Its folder is %s.", suite.name, f"{suite.gpu_hours:,.1f}", folder)
    if not submits:
        for script in suite.scripts:
            local.run_script(root, script, folder / script.name, overrides or [])
    elif (refused := submit_suite(root, suite, folder, overrides or [], sites)) and not wait:
        raise RunError(f"{profile.launcher.title()} refused {', '.join(refused)}.")
    if submits and not wait:
        logger.info("Once the jobs have ended: nemo-rl suite collect %s", folder)
    else:
        collect(folder, wait, history, junit)


@app.command()
def collect(
    folder: Annotated[Path, typer.Argument(help="The folder that `nemo-rl suite run` printed.")],
    wait: Wait = False,
    history: History = None,
    junit: Junit = None,
) -> None:
    """Record a suite's run in the history, and write JUnit XML. Exits with 1 if a script failed."""
    from nemo_rl.suites.collect import collect as collect_folder

    collect_folder(folder, history or _HISTORY, junit, wait)


@app.command()
def accept(
    recipes: Annotated[list[str], typer.Argument(help="The recipes' names, as the dashboard shows them.")],
    history: History = None,
) -> None:
    """Accept recipes' latest metrics as their new baseline, after a change that was intended."""
    from nemo_rl.suites.accept import accept_levels

    accept_levels(history or _HISTORY, recipes)


def _table(suite: Suite) -> str:
    width = max([len(suite.name), *(len(script.name) + 2 for script in suite.scripts)])
    row = f"{{:<{width}}}{{:>7}}{{:>6}}{{:>7}}{{:>6}}{{:>9}}{{:>11}}".format
    lines = [row(suite.name, "nodes", "GPUs", "steps", "runs", "minutes", "GPU-hours")]
    for s in suite.scripts:
        cost = f"{s.gpu_hours:,.1f}"
        lines.append(row(f"  {s.name}", s.nodes, s.gpus, s.max_steps, s.runs, s.minutes, cost))
    budget = "" if suite.budget is None else f" of a budget of {suite.budget:,g}"
    return "\n".join([*lines, f"  Total: {suite.gpu_hours:,.1f} GPU-hours{budget}"])
