import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from nemo_rl.errors import UserError

RunArgument = Annotated[Path, typer.Argument(help="The run's logger.log_dir, or a sweep's.")]


def status(
    run: RunArgument,
    as_json: Annotated[bool, typer.Option("--json", help="One object a line, for each run.")] = False,
) -> None:
    """Show a run's jobs, phase, step, last checkpoint and first error."""
    from nemo_rl.launch.overview import find_runs, overview

    found = map(overview, find_runs(run.expanduser()))
    texts = [json.dumps(asdict(summary)) if as_json else str(summary) for summary in found]
    print(*texts, sep="\n" if as_json else "\n\n")


def logs(
    run: Annotated[Path, typer.Argument(help="The run's logger.log_dir.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing until the jobs have ended.")] = False,
) -> None:
    """Print the output of a submitted run."""
    from nemo_rl.launch.launcher import launcher_of

    (first, folder), *others = _submissions(run).items()
    if others:
        raise UserError(f"{run} holds {len(others) + 1} runs.\n  Name one, such as {first}.")
    launcher_of(folder).logs(folder, follow)


def cancel(run: RunArgument) -> None:
    """Cancel the jobs of a submitted run, or of a whole sweep."""
    from nemo_rl.launch.launcher import launcher_of

    for log_dir, folder in _submissions(run).items():
        launcher = launcher_of(folder)
        active = [job for job, state in launcher.states(folder).items() if state.active]
        launcher.cancel(folder)
        print(f"{log_dir}: " + (f"cancelled {', '.join(active)}." if active else "no job is pending or running."))


def _submissions(run: Path) -> dict[Path, Path]:
    """The folder of each submitted run's jobs."""
    from nemo_rl.launch.overview import find_runs
    from nemo_rl.launch.training import submitted_folder

    found = {log_dir: folder for log_dir in find_runs(run.expanduser()) if (folder := submitted_folder(log_dir))}
    if not found:
        raise UserError(f"{run}: `nemo-rl submit` did not start this run.\n  Use the tools that started it.")
    return found
