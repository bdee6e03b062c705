import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nemo_rl.cli.options import ConfigOption, Overrides, online_section
from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.config.recipe import load_recipe
from nemo_rl.distributed.network import NO_REPORTING
from nemo_rl.errors import UserError, closest, did_you_mean
from nemo_rl.tracking.terminal import printable

if TYPE_CHECKING:
    from nemo_rl.data.dataset import Example
    from nemo_rl.data.splits import Source

_ROWS, _GROUPS = 100, 500
_LIMIT = f"At most this many rows of each data set ({_ROWS}), or groups of samples ({_GROUPS}). 0 is all."


def score(
    config: ConfigOption,
    overrides: Overrides = None,
    response: Annotated[list[str] | None, typer.Option(help="Score this text. Repeat it to make a group.")] = None,
    row: Annotated[str | None, typer.Option(help="The row for --response, as 12 or data.csv:12.")] = None,
    samples: Annotated[Path | None, typer.Option(help="Score a run's log folder, or a file of samples.")] = None,
    gold_as: Annotated[str | None, typer.Option(help="How to write each gold, as 'It is {gold}.'")] = None,
    dataset: Annotated[str | None, typer.Option(help="Use only the data set with this name.")] = None,
    limit: Annotated[int | None, typer.Option(min=0, help=_LIMIT, show_default=False)] = None,
) -> None:
    """Run a recipe's rewards with no model: on the golds, on a response that you type, or on logged samples."""
    os.environ.update(NO_REPORTING)
    given = {"--response": response, "--row": row, "--samples": samples, "--gold-as": gold_as, "--dataset": dataset}
    _check_options({name for name, value in (given | {"--limit": limit}).items() if value is not None}, gold_as)
    online_section(config, overrides or (), "Use a GRPO or PPO recipe.")
    recipe = load_recipe(config, overrides or ())
    from nemo_rl.checking.scoring.golds import score_golds
    from nemo_rl.checking.scoring.samples import score_samples
    from nemo_rl.checking.scoring.scorer import Scorer
    from nemo_rl.checking.scoring.typed import find_row, score_typed

    with recipe.locating():
        scorer = Scorer(recipe.config, with_noise=samples is not None)  # logged rewards have it
        datasets = _datasets(recipe.config, dataset)
        if samples:
            _show(score_samples(scorer, datasets, samples.expanduser(), _GROUPS if limit is None else limit))
        elif response:
            _show(score_typed(scorer, find_row(datasets, row), response))
        else:
            for each in datasets:
                _show(score_golds(scorer, each, _ROWS if limit is None else limit, gold_as))
    if failures := list(scorer.failures()):
        _show(failures)
        raise typer.Exit(1)


def _check_options(given: set[str], gold_as: str | None) -> None:
    for mode, others in {
        "--response": ("--samples", "--gold-as", "--limit"),
        "--samples": ("--gold-as", "--dataset"),
    }.items():
        if mode in given and (clash := next(filter(given.__contains__, others), None)):
            raise UserError(f"{clash} has no meaning with {mode}.\n  Leave one of them out.")
    if "--row" in given and "--response" not in given:
        raise UserError("--row chooses the row for a response.\n  Add --response TEXT.")
    if gold_as is not None and "{gold}" not in gold_as:
        raise UserError(f"--gold-as {gold_as}: it has no place for the gold.\n  Write {{gold}} where that belongs.")


def _datasets(config: Config, name: str | None) -> list["Source[Example]"]:
    from nemo_rl.data.examples import load_examples

    splits = load_examples(config)
    _show([f"warning: {warning.cause}" for warning in splits.warnings()])
    datasets = {str(part.dataset.source.name): part.dataset for part in splits.train.parts + splits.validation.parts}
    if name is not None and name not in datasets:
        remedy = did_you_mean(closest(name, datasets), f"Use one of: {', '.join(datasets)}.")
        raise UserError(f"--dataset {name}: the recipe has no such data set.\n  {remedy}")
    return _scorable(config, [dataset for own, dataset in datasets.items() if name in (None, own)])


def _scorable(config: Config, datasets: list["Source[Example]"]) -> list["Source[Example]"]:
    agents = sorted(config.agents.keys() & {dataset.source.env_name for dataset in datasets})
    unscored = [name for name in agents if not config.env[name].reward_entries()]
    if not (chosen := [dataset for dataset in datasets if dataset.source.env_name not in unscored]):
        cause = "Its agent gives the only reward and needs a model to call, and this command starts none."
        raise refuse(f"env.{unscored[0]}", cause, "Run nemo-rl eval, and read its scores with nemo-rl samples.")
    _show(f"warning: the agent of env.{name} is not run, so any reward that it returns is left out." for name in agents)
    return chosen


def _show(paragraphs: Iterable[str]) -> None:
    for paragraph in paragraphs:
        print(printable(paragraph), end="\n\n", flush=True)
