import math
import random

import pytest

from nemo_rl.dashboard.bands import Baseline
from nemo_rl.dashboard.regressions import Regression, judge
from nemo_rl.dashboard.signals import SIGNALS, levels, phases
from nemo_rl.dashboard.sources import Summary
from nemo_rl.tracking.digest import Series
from tests.unit.dashboard.nights import run

USUAL = {"reward": 0.8, "accuracy": 0.7, "error": 0.01, "time": 100.0, "memory": 60.0}
NOISE = {"reward": 0.04, "accuracy": 0.05, "error": 0.25, "time": 0.1, "memory": 0.04}


def night(status="passed", config="one", **changes):
    return Summary(run(0, status=status, config_hash=config), USUAL | changes, load=None)


def noisy(generator, count):
    return [night(**{name: USUAL[name] * generator.gauss(1, NOISE[name]) for name in USUAL}) for _ in range(count)]


def found(*nights):
    return judge(nights)[1]


@pytest.mark.parametrize("change", [{"reward": 0.7}, {"accuracy": 0.6}, {"error": 0.02}, {"time": 120}, {"memory": 67}])
def test_a_run_that_passes_its_checks_and_leaves_the_band_is_flagged(change):
    assert found(*[night()] * 3, *[night(**change)] * 2) == [Regression(3, 4, 2, list(change))]


def test_small_changes_improvements_and_young_recipes_are_not_flagged():
    assert not found(*[night()] * 9, night(reward=0.77, time=110), night(reward=0.99, error=0, time=20, memory=1))
    assert not found(*[night(error=1e-7)] * 3, night(error=5e-6))
    assert not found(night(), night(), night(reward=0))


def test_five_noisy_nights_are_enough_to_show_a_collapse():
    assert found(*(night(accuracy=value) for value in (0.58, 0.45, 0.53, 0.47, 0.52, 0)))[0].causes == ["accuracy"]


def test_a_value_that_is_not_finite_is_flagged_without_a_band():
    assert found(night(reward=math.nan), night()) == [Regression(0, 0, None, ["reward"], "recovered")]


def test_a_crash_is_not_blamed_on_an_older_slowdown():
    slow = night(time=200)
    assert found(*[night()] * 3, slow, night("unfinished", "", time=100), slow) == [
        Regression(3, 5, 2, ["time"]),
        Regression(4, 4, 3, ["verdict"], "recovered"),
    ]


def test_failed_runs_never_become_the_usual():
    assert found(*[night()] * 3, *[night("failed", reward=0.1)] * 40, night(reward=0.2)) == [
        Regression(3, 43, 2, ["verdict", "reward"])
    ]


def test_a_changed_config_starts_a_new_band_and_changing_back_finds_the_old_one():
    other = night(config="two", time=300)
    judgements, regressions = judge([*[night()] * 3, *[other] * 3, night(config="two", time=400), night(time=300)])
    assert regressions == [Regression(6, 6, 5, ["time"], "reconfigured"), Regression(7, 7, 5, ["time"])]
    assert [own.reconfigured_from for own in judgements] == [None, None, None, 2, None, None, None, 6]


def test_a_lasting_change_becomes_the_usual_level():
    assert found(*[night()] * 5, *[night(time=50)] * 3, night()) == [Regression(8, 8, 7, ["time"])]
    assert found(*[night()] * 5, *[night(time=200)] * 20) == [Regression(5, 18, 4, ["time"], "settled")]


def test_noisy_nights_raise_few_alarms_and_a_real_drop_still_shows():
    generator = random.Random(0)
    alarms = sum(len(found(*noisy(generator, 100))) for _ in range(50))
    assert alarms <= 10  # in 5,000 runs of five signals each
    drops = [found(*noisy(generator, 30), night(reward=0.55))[-1:] for _ in range(30)]
    assert all(drop and (drop[0].first_bad, drop[0].causes) == (30, ["reward"]) for drop in drops)


@pytest.mark.parametrize(("count", "quantile"), [(8, 6.55), (10, 5.6), (30, 4.1)])
def test_the_band_is_students_prediction_interval(count, quantile):
    """The quantiles are of Student's t at 1 - 1.59e-4."""
    baseline = Baseline(SIGNALS[0])
    for index in range(count):
        baseline.add((-1) ** index, band=None)
    deviation = math.sqrt(count / (count - 1))
    assert baseline.band().high == pytest.approx(quantile * deviation * math.sqrt(1 + 1 / count), rel=0.06)


def test_levels_and_phases_of_a_run():
    values = {
        "train/reward": [0, 0, 0, 0, 0, 0, 0.5, 1],
        "train/token_mult_prob_error": [1.5, 1.25, 9],
        "validation/accuracy": [0.5, None],
        "timing/train/total_step_time": [90, 10, 12],
        "timing/train/training_prep": [1, 1, 1],
        "timing/train/policy_training": [80, 5, 5],
        "timing/train/prepare_for_generation/total": [2, 2, 2],
        "timing/train/prepare_for_generation/transfer_and_update_weights": [1, 1, 1],
        "performance/host_memory_gb": [500],
        "performance/gpu_memory_gb": [3, 7, 5],
    }
    series = {name: Series(steps=list(range(len(own))), values=own) for name, own in values.items()}
    expected = {"reward": 0.75, "accuracy": math.nan, "error": 0.5, "time": 11, "memory": 7}
    assert levels(series) == pytest.approx(expected, nan_ok=True)
    busy = {name: seconds for name, seconds in phases(series).items() if any(seconds)}
    assert busy == {"Training": [81, 6, 6], "Refit": [2, 2, 2], "Other": [7, 2, 4]}
