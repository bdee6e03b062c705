"""Made-up nights, and the dashboard of them."""

import base64
import gzip
import json
import re
from datetime import UTC, datetime, timedelta

from typer.testing import CliRunner

from nemo_rl.cli.main import app
from nemo_rl.tracking import history
from nemo_rl.tracking.digest import Digest, MetricSeries, Response, SampledStep

NEVER_STARTED = {"status": "unfinished", "error": "It never started, or was killed."}
FIRST = datetime(2026, 1, 1, 2, tzinfo=UTC)


def dashboard(output, *arguments):
    """What the command's page holds: the overview, and each recipe's view."""
    CliRunner().invoke(app, ["dashboard", *map(str, arguments), "--output", str(output)], catch_exceptions=False)
    page = output.read_text()
    packed = re.findall(r'class="recipe-data" value="(.*?)"', page)
    overview = json.loads(re.search(r'id="overview">(.*?)</script>', page)[1])
    return overview, [json.loads(gzip.decompress(base64.b64decode(own))) for own in packed]


def commit(night):
    return f"{night:04d}" + "c" * 36


def run(night, recipe="a", **fields):
    usual = {"suite": "nightly", "commit": commit(night), "config_hash": "one", "status": "passed"}
    return history.Run(recipe=recipe, **{"started": FIRST + timedelta(days=night)} | usual | fields)


def record(folder, night, recipe="a", reward=0.8, generation=6.0, text="4", seed=1, algorithm="grpo", **fields):
    def series(*values):
        return MetricSeries(steps=list(range(1, len(values) + 1)), values=list(values))

    curves = {
        "train/reward": series(0.1, 0.4, 0.5, reward),
        "validation/accuracy": MetricSeries(steps=[0, 4], values=[0.1, 0.7]),
        "train/token_mult_prob_error": series(*[1.01] * 4),
        "timing/train/generation": series(*[generation] * 4),
        "timing/train/policy_training": series(*[3] * 4),
        "timing/train/total_step_time": series(*[generation + 4] * 4),
        "performance/host_memory_gb": series(1, 2, 2, 2),
    }
    samples = [
        SampledStep(
            kind="train",
            step=step,
            responses=[
                Response(group=0, prompt=f"Step {step}? {text}", response=text, finish_reason="stop", reward=reward)
                for reward in (1, int(step == 1))
            ],
        )
        for step in (1, 4)
    ]
    digest = Digest(series=curves, samples=samples, settings={f"{algorithm}.seed": seed})
    entry = history.Entry(format_version=1, run=run(night, recipe, **fields), digest=digest)
    history.write(folder, entry)


def checked(**passed):
    """A run's fields, by whether each of its checks passed."""
    checks = [history.Check(expression=name, value=0.5, passed=own) for name, own in passed.items()]
    return {"status": "passed" if all(passed.values()) else "failed", "checks": checks}


def crashed(cause="Out of memory."):
    return {"status": "unfinished", "error": f"It stopped at step 2 of 4.\nStep 2\n{cause}\n  Try less."}
