import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer


def status(
    run: Annotated[Path, typer.Argument(help="The run's logger.log_dir, or a sweep's.")],
    as_json: Annotated[bool, typer.Option("--json", help="One object a line, for each run.")] = False,
) -> None:
    """Show a run's jobs, phase, step, last checkpoint and first error."""
    from nemo_rl.launch.overview import find_runs, overview

    found = map(overview, find_runs(run.expanduser()))
    texts = [json.dumps(asdict(summary)) if as_json else str(summary) for summary in found]
    print(*texts, sep="\n" if as_json else "\n\n")
