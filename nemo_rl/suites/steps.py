"""The commands that a suite script calls. They import only the standard library, so they start at once."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from nemo_rl.errors import RunError, UserError
from nemo_rl.suites.expressions import Outcome, evaluate
from nemo_rl.suites.metrics import Metrics, last_step, read_dump, read_events, read_log, write_dump
from nemo_rl.suites.verdict import CHECKS, SuiteVerdict, add_checks, judge, read_checks


def run(command: Callable[[], None]) -> None:
    sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    try:
        command()
    except (UserError, RunError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


def dump_metrics() -> None:
    parser = argparse.ArgumentParser(description='Write the metrics of a run as {metric: {"step": value}}.')
    parser.add_argument("log_dir", type=Path, help="holds metrics.jsonl, or else TensorBoard's files at any depth")
    parser.add_argument("--output_path", type=Path, required=True)
    arguments = parser.parse_args()
    folder = arguments.log_dir
    if (log := folder / "metrics.jsonl").exists():
        source, metrics = str(log), read_log(log)
    elif events := sorted(folder.rglob("events.out.tfevents.*")):
        source, metrics = f"the TensorBoard files in {folder}", read_events(events)
    else:
        raise UserError(f"{folder}: holds no metrics.jsonl and no TensorBoard files.\n  Give a run's logger.log_dir.")
    write_dump(metrics, arguments.output_path)
    print(f"Wrote {len(metrics)} metrics, up to step {last_step(metrics)}, from {source} to {arguments.output_path}.")


def check_metrics() -> None:
    parser = argparse.ArgumentParser(description="Check a run's metrics. docs/suites.md describes the checks.")
    parser.add_argument("metrics", type=Path, help="what tests/json_dump_tb_logs.py wrote")
    parser.add_argument("checks", nargs=argparse.REMAINDER, help="such as 'mean(data[\"train/reward\"]) > 0.3'")
    arguments = parser.parse_args()
    if not arguments.checks:
        parser.error("give at least one check")
    metrics = read_dump(arguments.metrics)
    outcomes, mistakes = [], []
    for expression in arguments.checks:
        try:
            outcomes.append(evaluate(expression, metrics))
        except UserError as error:
            outcomes.append(Outcome(expression[:200], False, "this is not a check"))
            mistakes.append(str(error))
    print("Metric Checks")  # NeMo-RL's log watchers look for this, and for FAIL
    for outcome in outcomes:
        print(f"  {'PASS' if outcome.passed else 'FAIL'}  {outcome.expression}   [{outcome.detail}]")
    if folder := os.environ.get("SUITE_RUN_DIR"):  # from common.env, since a user's script passes no such argument
        add_checks(Path(folder) / CHECKS, outcomes)
    if mistakes:
        raise UserError("\n\n".join(mistakes))
    if failed := sum(not outcome.passed for outcome in outcomes):
        raise RunError(f"{failed} of {len(outcomes)} checks failed.")


def _finish(folder: Path, script: str, status: str, max_steps: str, seconds: str, log_dir: str, dump: str) -> None:
    """Judges the script that is ending, and writes its verdict."""
    log = Path(log_dir) / "metrics.jsonl"
    metrics: Metrics = read_log(log) if log.exists() else read_dump(Path(dump)) if Path(dump).exists() else {}
    earlier = SuiteVerdict.read(folder)
    total = int(seconds) + (earlier.seconds if earlier else 0)
    text = Path(script).read_text(errors="replace")
    verdict = judge(text, int(status), metrics, int(max_steps), read_checks(folder / CHECKS), total)
    verdict.write(folder)
    _announce(folder, verdict)


def _recall(folder: Path, max_steps: str) -> None:
    """Repeats the verdict of a run that is over, and otherwise prints nothing."""
    verdict = SuiteVerdict.read(folder)
    if verdict and verdict.final and verdict.steps >= int(max_steps):
        print(f"{folder} has already reached step {verdict.steps}. Remove it to run again.")
        _announce(folder, verdict)


def _announce(folder: Path, verdict: SuiteVerdict) -> None:
    if verdict.failure:
        raise RunError(f"FAIL {folder.name}: {verdict.failure}")
    print(f"PASS {folder.name}")


if __name__ == "__main__":  # for common.env
    _commands: dict[str, Callable[..., None]] = {"finish": _finish, "recall": _recall}
    run(lambda: _commands[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:]))
