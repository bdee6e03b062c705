import math
import random

import pytest

from nemo_rl.launch.sweep import Point
from nemo_rl.launch.sweep_results import SweepRun, best_run, report
from nemo_rl.tracking.metrics import metrics_line
from tests.support.recipes import TINY, tiny

CONFIG = tiny()


def run_of(folder, seed, accuracies, state="finished", **ranking):
    """Step 0 is the validation before training."""
    changes = {f"checkpointing.{name}": value for name, value in ranking.items()}
    config = CONFIG.changed(changes | {"logger.log_dir": f"{folder}/seed={seed}"})
    run = SweepRun(Point(f"seed={seed}", (), (f"grpo.seed={seed}",)), config, state)
    run.log_dir.mkdir()
    rows = [
        {"validation/accuracy": value} | ({"train/loss": 1} if step else {}) for step, value in enumerate(accuracies)
    ]
    (run.log_dir / "metrics.jsonl").write_text("".join(metrics_line(*row) for row in enumerate(rows)))
    run.read_steps()
    return run


def test_the_table_marks_the_best_finished_run(tmp_path):
    runs = [
        run_of(tmp_path, 1, [0.9, 0.5, 0.5, 0.25]),
        run_of(tmp_path, 2, [0.9, math.nan, 0.75]),
        run_of(tmp_path, 3, [0.9, 1], "failed"),
        run_of(tmp_path, 4, [], "not started"),
    ]
    assert report(runs, TINY).replace(str(tmp_path), "logs").splitlines() == [
        "   seed  state        steps  best val:accuracy  at step  last val:accuracy  folder",
        "   1     finished     3      0.5                2        0.25               logs/seed=1",
        "*  2     finished     2      0.75               2        0.75               logs/seed=2",
        "   3     failed       1      1                  1        1                  logs/seed=3",
        "   4     not started  -      -                  -        -                  logs/seed=4",
        "",
        "* The best run by val:accuracy.",
        "To compare the runs:",
        "  nemo-rl dashboard logs",
        "There is no checkpoint to branch from, since checkpointing.enabled is false.",
    ]


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_no_trained_step_of_any_run_beats_the_best_run(tmp_path, higher_is_better):
    rng = random.Random(0)
    values = [[rng.random() for _ in range(rng.randint(2, 6))] for _ in range(8)]
    runs = [run_of(tmp_path, seed, own, higher_is_better=higher_is_better) for seed, own in enumerate(values)]
    ordered = sorted((value, seed, step) for seed, own in enumerate(values) for step, value in enumerate(own) if step)
    _, seed, step = ordered[-1 if higher_is_better else 0]
    assert best_run(runs)[0] is runs[seed] and runs[seed].best_step == step


def test_runs_that_cannot_be_ranked_have_no_best(tmp_path):
    unlike = [run_of(tmp_path, 1, [0, 1]), run_of(tmp_path, 2, [0, 1], metric_name="train:loss")]
    assert best_run(unlike) == (None, "No run is marked as the best, since they are ranked in different ways.")
    assert "no finished run has logged val:accuracy" in best_run([run_of(tmp_path, 3, [0])])[1]
