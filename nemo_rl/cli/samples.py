import json
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from nemo_rl.errors import UserError

_SHOWN = 10
_WHERE = "Such as 'reward<0.5', on reward, advantage, length or a named reward. It can be repeated."
_SORT = "By reward, advantage, length, step or a named reward. With - before it, the largest come first."


def samples(
    path: Annotated[Path, typer.Argument(help="A run's logger.log_dir, an eval's folder, or a file of samples.")],
    step: Annotated[str | None, typer.Option(help="Such as 40, 10-20, 10- or last.")] = None,
    train: Annotated[bool | None, typer.Option("--train/--val", help="Only these.", show_default=False)] = None,
    dataset: Annotated[str | None, typer.Option(help="Only this data set's.")] = None,
    row: Annotated[str | None, typer.Option(help="Only this row's, such as 12 or mine.csv:12.")] = None,
    where: Annotated[list[str] | None, typer.Option(help=_WHERE)] = None,
    solved: Annotated[bool | None, typer.Option("--solved/--unsolved", help="Only these.", show_default=False)] = None,
    errors: Annotated[bool, typer.Option("--errors", help="Only those for which a reward failed.")] = False,
    truncated: Annotated[bool, typer.Option("--truncated", help="Only those that a length limit cut off.")] = False,
    text: Annotated[str | None, typer.Option(help="Only those with this in prompt, response or error.")] = None,
    always_solved: Annotated[bool, typer.Option("--always-solved", help="List the prompts that were.")] = False,
    never_solved: Annotated[bool, typer.Option("--never-solved", help="List the prompts that were.")] = False,
    sort: Annotated[str | None, typer.Option(help=_SORT)] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, max=10**9, help=f"0 is all. The default is {_SHOWN}, or all with --json.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Do not shorten long texts.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="One object a line.")] = False,
) -> None:
    """Filter and sort a run's samples, or list the prompts that it always or never solved."""
    from nemo_rl.tracking.sample_files import find_files, select_files
    from nemo_rl.tracking.sample_search import Comparison, SampleFilter, in_order, uniform_prompts
    from nemo_rl.tracking.sample_text import prompt_text, sample_text

    lists_prompts = always_solved or never_solved
    if lists_prompts and (always_solved == never_solved or solved is not None or sort):
        cause = "--always-solved and --never-solved go neither together nor with --solved, --unsolved or --sort."
        raise UserError(f"{cause}\n  Choose one of them.")
    limit = (0 if as_json else _SHOWN) if limit is None else limit
    sorted_by = sort and sort.removeprefix("-")
    comparisons = list(map(Comparison.parse, where or ()))
    chosen = SampleFilter(dataset, row, comparisons, solved, errors, truncated, text, sorted_by, lists_prompts)
    files = select_files(find_files(path.expanduser()), None if train is None else "train" if train else "val", step)
    matches = chosen.matches(files)
    if sorted_by:
        matches = in_order(matches, sorted_by, sorted_by != sort, limit and limit + 1)

    if lists_prompts:
        prompts = uniform_prompts(matches, always_solved)
        texts = (json.dumps(own) if as_json else prompt_text(own, always_solved, full) for own in prompts)
    else:
        texts = (match.to_json() if as_json else sample_text(match, full) for match in matches)
    if not _print(texts, limit, as_json):
        _note(f"No {'prompt' if lists_prompts else 'sample'} matches, in {chosen.read:,} samples.")
    for name, count in chosen.lacking.items():
        why = "their rewards do not say which responses are right, " * (name == "solved")
        _note(f"{count:,} samples have no `{name}` and are left out: {why}they have format 1, or they are of a dump.")


def _print(texts: Iterator[str], limit: int, as_json: bool) -> bool:
    """Returns whether there was any."""
    count = 0
    for count, text in enumerate(islice(texts, limit or None), 1):
        print(text if as_json or count == 1 else f"\n{text}", flush=True)
    if next(texts, None):
        _note(f"\nThese are the first {count:,}. --limit 0 prints all.")
    return count > 0


def _note(text: str) -> None:
    print(text, file=sys.stderr)
