import json
from pathlib import Path
from typing import Annotated, Any

import typer

from nemo_rl.errors import UserError

_COLUMNS = {
    "error": "mean error",
    "error_without_replay": "without replay",
    "bias": "trainer - sampler",
    "worst": "worst",
}


def diagnose(
    dump: Annotated[Path, typer.Argument(help="A step_N.parquet, or a folder of them for its newest.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Explain where a rollout dump's sampler and trainer disagree."""
    from nemo_rl.records.dump import dump_path, dumped_steps, read_dump
    from nemo_rl.tracking.mismatch import explain

    if dump.is_dir() and not dumped_steps(dump):
        raise UserError(f"{dump} holds no step_N.parquet.\n  Name a run's grpo.rollout_dumps.write_dir.")
    header, rows = read_dump(dump_path(dump, dumped_steps(dump)[-1]) if dump.is_dir() else dump)
    if not (scored := [row for row in rows if row.trainer_logprobs is not None and len(row.trainer_logprobs)]):
        raise UserError(
            f"{dump} lacks the trainer's log-probabilities.\n"
            "  Add them with a run that has grpo.rollout_dumps.read_dir, a new write_dir and with_trainer_logprobs."
        )
    report = explain(header, scored)
    print(json.dumps(report, indent=2) if as_json else _as_text(report))


def _as_text(report: dict[str, Any]) -> str:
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
    return "\n".join([*lines, *report["findings"]])
