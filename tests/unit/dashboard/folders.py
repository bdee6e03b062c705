"""Made-up log folders."""

import os

import yaml

from nemo_rl.tracking.metrics import metrics_line
from nemo_rl.tracking.samples import LoggedSample, write_samples
from nemo_rl.tracking.status import StatusFile
from tests.unit.dashboard.nights import FIRST


def start_run(folder, minute, settings, **status):
    (launch := folder / "exp_001").mkdir(parents=True)
    (launch / "config.yaml").write_text(yaml.safe_dump(settings))
    os.utime(launch / "config.yaml", (FIRST.replace(hour=12, minute=minute).timestamp(),) * 2)
    StatusFile(folder, last_step=20).update(**{"phase": "finished"} | status)
    return folder


def log(folder, step, metrics):
    with (folder / "metrics.jsonl").open("a") as file:
        file.write(metrics_line(step, metrics))


def log_steps(folder, steps, slope, text="said"):
    """Each fifth step has a validation, on 10 prompts of the set `sums` and then 2 of `words`."""
    for step in steps:
        reward = slope * step
        metrics = {"train/reward": reward, "train/reward/format": 1, "train/loss": -reward, "train/lr": slope}
        if step % 5 == 0:
            metrics |= {f"validation/{name}": reward for name in ("accuracy", "pass@4", "dataset/sums/accuracy")}
            metrics |= {"validation/avg_length": 2, "validation/pass@4_low": 0, "validation/pass@4_high": 1}
            samples = [
                LoggedSample(
                    group=group,
                    prompt=f"Question {group}",
                    response=f"{text} {group} at {step}",
                    finish_reason="stop",
                    reward=own,
                    dataset="sums" if group < 10 else "words",
                    gold=f"gold {group}",
                )
                for group in range(12)
                for own in (0, 1, 0.2)
            ]
            write_samples(folder / f"exp_001/val_data_step{step}.jsonl", samples)
        log(folder, step, metrics)
