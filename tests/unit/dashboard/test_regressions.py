import math
import random
from dataclasses import replace

import pytest

from nemo_rl.suites.dashboard.bands import Baseline
from nemo_rl.suites.dashboard.recipes import judge_recipes
from nemo_rl.suites.dashboard.signals import SIGNALS, levels, phases
from nemo_rl.suites.dashboard.sources import Summary
from nemo_rl.tracking.digest import MetricSeries
from tests.unit.dashboard.nights import checked, crashed, run

USUAL = {"reward": 0.8, "accuracy": 0.7, "error": 0.01, "time": 100.0, "memory": 60.0}
NOISE = {"reward": 0.04, "accuracy": 0.05, "error": 0.25, "time": 0.1, "memory": 0.04}


def night(config="one", fields=None, accepted=False, **changes):
    return Summary(run(0, config_hash=config, **fields or {}), USUAL | changes, load=None, is_accepted=accepted)


def noisy(generator, count):
    return [night(**{name: USUAL[name] * generator.gauss(1, NOISE[name]) for name in USUAL}) for _ in range(count)]


def found(*nights):
    """Each regression's first and last bad run, last good run, faults and ending."""
    (recipe,) = judge_recipes({"a": nights})
    return [
        (own.bad[0], own.bad[-1], own.last_good, [fault.name or fault.kind for fault in own.faults], own.ending)
        for own in recipe.regressions
    ]


@pytest.mark.parametrize("change", [{"reward": 0.7}, {"accuracy": 0.6}, {"error": 0.02}, {"time": 120}, {"memory": 67}])
def test_a_run_that_passes_its_checks_and_leaves_the_band_is_flagged(change):
    assert found(*[night()] * 3, *[night(**change)] * 2) == [(3, 4, 2, list(change), "open")]


def test_small_changes_improvements_and_young_recipes_are_not_flagged():
    assert not found(*[night()] * 9, night(reward=0.77, time=110), night(reward=0.99, error=0, time=20, memory=1))
    assert not found(*[night(error=1e-7)] * 3, night(error=5e-6))
    assert not found(night(), night(), night(reward=0))


def test_five_noisy_nights_are_enough_to_show_a_collapse():
    assert found(*(night(accuracy=value) for value in (0.58, 0.45, 0.53, 0.47, 0.52, 0)))[0][3] == ["accuracy"]


def test_a_value_that_is_not_finite_is_flagged_without_a_band():
    assert found(night(reward=math.nan), night()) == [(0, 0, None, ["reward"], "recovered")]


def test_a_crash_is_not_blamed_on_an_older_slowdown():
    slow = night(time=200)
    assert found(*[night()] * 3, slow, night("", crashed("Lost."), time=100), slow) == [
        (3, 5, 2, ["time"], "open"),
        (4, 4, 3, ["Lost."], "recovered"),
    ]


def test_a_crash_with_another_cause_is_another_fault_and_one_with_other_numbers_is_not():
    causes = ["Rank 3 died in /a/b", "Rank 17 died in /a/c", "ImportError: kernels"]
    assert found(night(), *(night(fields=crashed(cause)) for cause in causes)) == [
        (1, 2, 0, ["Rank died in"], "open"),
        (3, 3, 0, ["ImportError: kernels"], "open"),
    ]


def test_each_check_is_its_own_fault_and_one_that_was_skipped_is_not_cleared():
    nights = [checked(a=True, b=True), checked(a=True, b=False), checked(a=False, b=False), checked(a=False)]
    assert found(*(night(fields=own) for own in nights)) == [(1, 2, 0, ["b"], "open"), (2, 3, 1, ["a"], "open")]
    assert [own[-1] for own in found(*(night(fields=own) for own in [*nights, checked(a=True)]))] == [
        *("removed", "recovered")
    ]


def test_a_nan_and_a_failing_script_are_faults_beside_a_check():
    failing, broken = night(fields=checked(a=False)), night(fields=checked(a=True) | {"status": "failed"})
    assert found(night(), broken, failing, replace(failing, first_nan="The loss is NaN.")) == [
        (1, 1, 0, ["script"], "open"),
        (2, 3, 1, ["a"], "open"),
        (3, 3, 2, ["nan"], "open"),
    ]


def test_failed_runs_never_become_the_usual():
    assert found(*[night()] * 3, *[night(fields=checked(a=False), reward=0.1)] * 40, night(reward=0.2))[1] == (
        *(3, 43, 2, ["reward"], "open"),
    )


def test_a_recipe_that_never_passed_can_still_slow_down():
    failing = checked(a=False)
    assert found(*[night(fields=failing)] * 4, night(fields=failing, time=200))[1] == (4, 4, 3, ["time"], "open")


def test_a_second_slowdown_has_its_own_first_bad_run():
    assert found(*[night()] * 3, *(night(time=own) for own in (200, 210, 400, 390, 200))) == [
        (3, 7, 2, ["time"], "open"),
        (5, 6, 4, ["time"], "recovered"),
    ]


def test_a_signal_that_is_no_longer_logged_is_not_cleared():
    assert found(*[night()] * 3, night(accuracy=0), replace(night(), levels={})) == [(3, 3, 2, ["accuracy"], "open")]


def test_a_lasting_gain_becomes_the_usual_level_and_a_loss_only_when_it_is_accepted():
    assert found(*[night()] * 5, *[night(time=50)] * 3, night()) == [(8, 8, 7, ["time"], "open")]
    assert found(*[night()] * 5, *[night(time=200)] * 50) == [(5, 54, 4, ["time"], "open")]
    assert found(*[night()] * 5, night(time=200, accepted=True), night(time=205), night(time=300)) == [
        (5, 5, 4, ["time"], "accepted"),
        (7, 7, 6, ["time"], "open"),
    ]


def test_noisy_nights_raise_few_alarms_and_a_real_drop_still_shows():
    generator = random.Random(0)
    alarms = sum(len(found(*noisy(generator, 100))) for _ in range(50))
    assert alarms <= 10  # in 5,000 runs of five signals each
    drops = [found(*noisy(generator, 30), night(reward=0.55))[-1:] for _ in range(30)]
    assert all(drop and (drop[0][0], drop[0][3]) == (30, ["reward"]) for drop in drops)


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
    series = {name: MetricSeries(steps=list(range(len(own))), values=own) for name, own in values.items()}
    expected = {"reward": 0.75, "accuracy": math.nan, "error": 0.5, "time": 11, "memory": 7}
    assert levels(series) == pytest.approx(expected, nan_ok=True)
    busy = {name: seconds for name, seconds in phases(series).items() if any(seconds)}
    assert busy == {"Training": [81, 6, 6], "Refit": [2, 2, 2], "Other": [7, 2, 4]}
