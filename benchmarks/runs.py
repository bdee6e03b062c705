"""A whole run of the command line, for the benchmarks that read its metrics."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

NEMO_RL = [sys.executable, "-c", "from nemo_rl.cli.main import main; main()"]
Rows = list[dict[str, float]]


def train(recipe: str, *overrides: str) -> Rows:
    """A row for each step. Its logs stay in a temporary folder."""
    folder = tempfile.mkdtemp(prefix="benchmark-")
    command = [*NEMO_RL, "train", "--config", recipe, f"logger.log_dir={folder}", "checkpointing.enabled=false"]
    command += overrides
    subprocess.run(command, check=True, stdout=sys.stderr)
    return [row for row in map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()) if row["step"]]


def seconds_by_phase(rows: Rows) -> dict[str, float]:
    """Medians, without the first two steps, which compile kernels."""
    names = [name for name in rows[-1] if name.startswith("timing/train/") and "per_sec" not in name]
    return {name.removeprefix("timing/train/"): median(row[name] for row in rows[2:]) for name in names}


def profile(seconds: dict[str, float]) -> str:
    return ", ".join(f"{name} {own:.3f}" for name, own in seconds.items() if own >= 0.001)
