"""The table at the end of a sweep, and the commands that come next."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from nemo_rl.checkpointing.branch import RESUME_FROM
from nemo_rl.checkpointing.store import find_checkpoint
from nemo_rl.config import Config
from nemo_rl.config.overrides import spelled
from nemo_rl.config.schema.loop import NO_LIMIT
from nemo_rl.errors import UserError
from nemo_rl.launch.sweep import Point, own_names
from nemo_rl.tracking.metrics import Metrics, read_metrics_lines
from nemo_rl.tracking.status import FINISHED

NOT_STARTED = "not started"
_VALIDATION = ("validation/accuracy", "validation/reward", "validation/loss", "validation/val_loss")


@dataclass
class SweepRun:
    point: Point
    config: Config
    state: str = NOT_STARTED
    steps: dict[int, Metrics] = field(default_factory=dict)  # those that it has trained

    @property
    def log_dir(self) -> Path:
        return Path(self.config.logger.log_dir).expanduser()

    def read_steps(self) -> None:
        """A validation before the first step says nothing about the run, and is left out."""
        rows = dict[int, Metrics]()
        for line in read_metrics_lines(self.log_dir):
            values = {name: value for name, value in (line.model_extra or {}).items() if value is not None}
            rows[line.step] = rows.get(line.step, {}) | values
        self.steps = {step: row for step, row in rows.items() if any(name.startswith("train/") for name in row)}

    @property
    def metric(self) -> str | None:
        return self.config.checkpointing.metric_among({name for row in self.steps.values() for name in row})

    @property
    def best_step(self) -> int | None:
        """The later step wins a tie, as it does among checkpoints."""
        values = self.series(self.metric)
        choose = max if self.config.checkpointing.higher_is_better else min
        return choose(reversed(values), key=values.__getitem__, default=None)

    def series(self, metric: str | None) -> dict[int, float]:
        return {step: row[metric] for step, row in self.steps.items() if metric in row}


def report(runs: Sequence[SweepRun], recipe: str) -> str:
    best, verdict = best_run(runs)
    lines = [*_table(runs, best), "", verdict]
    if logged := [run.log_dir for run in runs if run.steps]:
        parents = {run.log_dir.parent for run in runs}
        is_grouped = all(run.log_dir.name == run.point.label for run in runs) and len(parents) == 1
        folders = map(str, parents if is_grouped else logged)
        lines += ["To compare the runs:", "  " + shlex.join(["nemo-rl", "dashboard", *folders])]
    return "\n".join([*lines, *(_how_to_branch(best, recipe) if best else ())])


def best_run(runs: Sequence[SweepRun]) -> tuple[SweepRun | None, str]:
    """The best of the finished runs, and a sentence about it."""
    finished = [run for run in runs if run.state == FINISHED]
    ranked = [(run, run.series(run.metric)[step]) for run in finished if (step := run.best_step) is not None]
    if not ranked:
        metric = runs[0].config.checkpointing.metric_name
        why = f"no finished run has logged {metric}" if metric else "checkpointing.metric_name is null"
        return None, f"No run is marked as the best, since {why}."
    if len({(run.metric, run.config.checkpointing.higher_is_better) for run, _ in ranked}) > 1:
        return None, "No run is marked as the best, since they are ranked in different ways."
    choose = max if ranked[0][0].config.checkpointing.higher_is_better else min
    best, value = choose(ranked, key=lambda entry: entry[1])
    ties = sum(other == value for _, other in ranked) - 1
    tied = f", tied with {ties} other(s)" if ties else ""
    return best, f"* The best run by {_brief(str(best.metric))}{tied}."


def _table(runs: Sequence[SweepRun], best: SweepRun | None) -> Iterator[str]:
    swept = [override.partition("=")[0].lstrip("+") for override in runs[0].point.swept]
    short = [key.rpartition(".")[2] for key in swept]
    metrics = {run.metric for run in runs} - {None}
    shown = [name for name in _VALIDATION if any(run.series(name) for run in runs)]
    header = ["", *(short if len(set(short)) == len(short) else swept), "state", "steps"]
    header += [f"best {_brief(str(*metrics)) if len(metrics) == 1 else 'value'}", "at step"]
    rows = [[*header, *(f"last {_brief(name)}" for name in shown), "folder"]]
    for run in runs:
        step = run.best_step
        row = ["*" * (run is best), *(override.partition("=")[2] for override in run.point.swept)]
        row += [run.state, str(max(run.steps, default="-"))]
        row += ["-", "-"] if step is None else [f"{run.series(run.metric)[step]:.4g}", str(step)]
        row += [f"{values[max(values)]:.4g}" if values else "-" for values in map(run.series, shown)]
        rows.append([*row, str(run.log_dir)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _brief(metric: str) -> str:
    """A metric as `checkpointing.metric_name` spells it."""
    return metric.replace("validation/", "val/", 1).replace("/", ":", 1)


def _how_to_branch(run: SweepRun, recipe: str) -> Iterator[str]:
    saving = run.config.checkpointing
    if not saving.enabled:
        yield "There is no checkpoint to branch from, since checkpointing.enabled is false."
        return
    root = Path(saving.checkpoint_dir).expanduser()
    checkpoint, which = find_checkpoint(root), "newest"
    with contextlib.suppress(UserError):  # no saved step has been validated
        checkpoint, which = find_checkpoint(root, best=True), "best"
    step = checkpoint.progress().total_steps
    changes: dict[str, object] = {RESUME_FROM: str(root / checkpoint.folder.name)}
    changes |= {"checkpointing.resume_from_best": False} if saving.resume_from_best else {}
    names = {
        key: name
        for key, name in own_names(run.config).items()
        if run.config.logger.wandb_enabled or "wandb" not in key
    }
    changes |= {key: f"{name}-branch" for key, name in names.items()}
    if (limit := run.config.loop.max_num_steps) < NO_LIMIT:  # a branch counts on, and gets as many steps again
        changes[f"{run.config.algorithm}.max_num_steps"] = step + limit
    replaced = {*changes, *own_names(run.config)}
    kept = (text for text in run.point.overrides if text.partition("=")[0].lstrip("+") not in replaced)
    command = ["nemo-rl", "train", "--config", recipe, *kept, *(_override(*change) for change in changes.items())]
    yield f"To branch from the best run's {which} checkpoint, step {step}:"
    yield f"  {shlex.join(command)}"


def _override(key: str, value: object) -> str:
    """Double quotes read better than single ones inside a shell's."""
    needs_quotes = isinstance(value, str) and spelled(value) != value
    return f"{key}={QuotedString(str(value), Quote.double).with_quotes() if needs_quotes else spelled(value)}"
