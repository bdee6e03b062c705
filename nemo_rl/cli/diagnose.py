import json
from pathlib import Path
from typing import Annotated, Any

import typer

from nemo_rl.errors import UserError
from nemo_rl.tracking.terminal import printable

_UNSCORED = (
    "lacks the trainer's log-probabilities.\n"
    "  Add them with a run that has grpo.rollout_dumps.read_dir, a new write_dir and with_trainer_logprobs."
)
_PATHS = "Name a run's logger.log_dir, its grpo.rollout_dumps.write_dir, or a dump."
_UNMEASURED = (
    "A GRPO or PPO run measures its next step if you resume it with grpo.mismatch_breakdown.period=1.\n"
    "  If a refit's probe stopped it, raise policy.generation.guard.max_probe_error too, so that it gets that far."
)
_NO_CAUSES = (
    "The dump has no breakdown by cause. A run with grpo.rollout_dumps.read_dir and a new write_dir measures one."
)
_COLUMNS = {
    "error": "mean error",
    "error_without_replay": "without replay",
    "bias": "trainer - sampler",
    "worst": "worst",
}


def diagnose(
    path: Annotated[Path, typer.Argument(help="A run's logger.log_dir, a step_N.parquet, or a folder of dumps.")],
    step: Annotated[int | None, typer.Option(min=0, help="Show this step of the folder, and not its newest.")] = None,
    episode: Annotated[int | None, typer.Option(min=0, help="Show this row of a dump as a tree, from 0.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Explain why a run's sampler and trainer disagree. A dump also shows where, and why its episodes branched."""
    from nemo_rl.records.dump import dump_path, dumped_steps

    if not path.exists():
        raise UserError(f"{path} does not exist.\n  {_PATHS}")
    if not path.is_dir():
        report, lines = _of_dump(path, episode)
        _chosen(step, [report["step"]], path)
    elif steps := dumped_steps(path):
        report, lines = _of_dump(dump_path(path, _chosen(step, steps, path)), episode)
    else:
        report, lines = _of_run(path, step)
        if episode is not None:
            raise UserError(f"--episode needs a dump, and {path} holds none.\n  Name a grpo.rollout_dumps.write_dir.")
    print(json.dumps(report, indent=2) if as_json else "\n".join(lines))


def _chosen(step: int | None, steps: list[int], path: Path) -> int:
    if step is None:
        return steps[-1]
    if step not in steps:
        near = ", ".join(map(str, sorted(sorted(steps, key=lambda own: abs(own - step))[:5])))
        raise UserError(f"--step {step}: {path} has nothing of that step.\n  The nearest that it has: {near}.")
    return step


def _of_run(folder: Path, step: int | None) -> tuple[dict[str, Any], list[str]]:
    from nemo_rl.tracking.breakdown import breakdown_lines, history_lines, read_breakdowns

    if not (breakdowns := read_breakdowns(folder)):
        is_run = (folder / "metrics.jsonl").exists() or (folder / "config.yaml").exists()
        remedy = _UNMEASURED if is_run else _PATHS
        raise UserError(f"{folder} holds no step_N.parquet, and no step whose mismatch was measured.\n  {remedy}")
    shown = breakdowns[_chosen(step, list(breakdowns), folder)]
    history = [own.model_dump() for own in breakdowns.values()]
    lines = ["", *history_lines(list(breakdowns.values()))] if len(breakdowns) > 1 else []
    return {"step": shown.step, "breakdown": shown.model_dump(), "history": history}, [*breakdown_lines(shown), *lines]


def _of_dump(dump: Path, episode: int | None) -> tuple[dict[str, Any], list[str]]:
    from nemo_rl.records.dump import read_dump
    from nemo_rl.tracking.breakdown import Breakdown, breakdown_lines
    from nemo_rl.tracking.episode_tree import branch_reasons, episode_tree, tree_lines
    from nemo_rl.tracking.mismatch import explain

    header, rows = read_dump(dump)
    if episode is not None and episode >= len(rows):
        raise UserError(f"{dump} has no episode {episode}.\n  Give --episode a number from 0 to {len(rows) - 1}.")
    if (reasons := branch_reasons(rows)) and episode is None:
        episode = max(range(len(rows)), key=lambda index: len(rows[index].trajectory.branches))
    scored = [row for row in rows if row.trainer_logprobs is not None and len(row.trainer_logprobs)]
    if not scored and episode is None:
        raise UserError(f"{dump} {_UNSCORED}")
    report: dict[str, Any] = {"step": header.step, "findings": [f"The dump {_UNSCORED}"]}
    lines = list(report["findings"])
    if scored:
        breakdown = Breakdown.parse(json.dumps(header.breakdown).encode(), str(dump)) if header.breakdown else None
        report = explain(header, scored) | {"breakdown": breakdown and breakdown.model_dump()}
        lines = [*_mismatch_lines(report), "", *(breakdown_lines(breakdown) if breakdown else [_NO_CAUSES])]
    if reasons:
        lines += ["", "Why episodes branched", *(f"{n:>8,}  {printable(reason)}" for reason, n in reasons.items())]
    if episode is not None:
        report |= {"branch_reasons": reasons, "tree": episode_tree(header, rows, episode)}
        lines += ["", *tree_lines(report["tree"])]
    return report, lines


def _mismatch_lines(report: dict[str, Any]) -> list[str]:
    columns = {key: title for key, title in _COLUMNS.items() if key in report["all"]}
    tables = {
        f"Step {report['step']}": {"all": report["all"]} | report["by_attention"],
        "By position": report["by_position"],
        "By token, most error first": report["by_token"],
    }
    lines = []
    for title, rows in tables.items():
        lines.append(f"{title:<30}{'tokens':>10}" + "".join(f"{heading:>19}" for heading in columns.values()))
        for name, row in rows.items():
            lines.append(f"  {name[:27]:<28}{row['tokens']:>10,}" + "".join(f"{row[key]:>19.3g}" for key in columns))
        lines.append("")
    return [*lines, *report["findings"]]
