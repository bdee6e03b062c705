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
_COLUMNS = {
    "error": "mean error",
    "error_without_replay": "without replay",
    "bias": "trainer - sampler",
    "worst": "worst",
}


def diagnose(
    dump: Annotated[Path, typer.Argument(help="A step_N.parquet, or a folder of them for its newest.")],
    episode: Annotated[int | None, typer.Option(min=0, help="Show this row as a tree, counting from 0.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Explain where a rollout dump's sampler and trainer disagree, and why its episodes branched."""
    from nemo_rl.records.dump import dump_path, dumped_steps, read_dump
    from nemo_rl.tracking.episode_tree import branch_reasons, episode_tree, tree_lines
    from nemo_rl.tracking.mismatch import explain

    if dump.is_dir() and not dumped_steps(dump):
        raise UserError(f"{dump} holds no step_N.parquet.\n  Name a run's grpo.rollout_dumps.write_dir.")
    header, rows = read_dump(dump_path(dump, dumped_steps(dump)[-1]) if dump.is_dir() else dump)
    if episode is not None and episode >= len(rows):
        raise UserError(f"{dump} has no episode {episode}.\n  Give --episode a number from 0 to {len(rows) - 1}.")
    if (reasons := branch_reasons(rows)) and episode is None:
        episode = max(range(len(rows)), key=lambda index: len(rows[index].trajectory.branches))
    scored = [row for row in rows if row.trainer_logprobs is not None and len(row.trainer_logprobs)]
    if not scored and episode is None:
        raise UserError(f"{dump} {_UNSCORED}")
    report: dict[str, Any] = {"step": header.step, "findings": [f"The dump {_UNSCORED}"]}
    if scored:
        report = explain(header, scored)
    lines = _mismatch_lines(report) if scored else list(report["findings"])
    if reasons:
        lines += ["", "Why episodes branched", *(f"{n:>8,}  {printable(reason)}" for reason, n in reasons.items())]
    if episode is not None:
        report |= {"branch_reasons": reasons, "tree": episode_tree(header, rows, episode)}
        lines += ["", *tree_lines(report["tree"])]
    print(json.dumps(report, indent=2) if as_json else "\n".join(lines))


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
