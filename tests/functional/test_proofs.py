"""A refit's proof runs beside the next step, and is judged before that step changes a weight."""

from functools import partial

import pytest

from nemo_rl.checkpointing.store import newest_first
from tests.support import events, one_process
from tests.support.recipes import SHORT, TINY, read_metrics, series

pytestmark = pytest.mark.slow
NIGHTLY = pytest.mark.nightly

ASYNC, PPO = f"{TINY}-async", TINY.replace("grpo", "ppo")
OFFLOADING = "policy.generation.colocated.offload_policy=true"
LENIENT = "policy.generation.guard.max_logprob_error=99"
DRAINING = "grpo.async_grpo.in_flight_weight_updates=false"  # so the next batch is whole when a refit begins
COIN = "env.letters.reward=tests.support.mishaps.parity"


def run(folder, engine, *overrides, recipe=TINY, status=0, slow_updates=0):
    """The run's errors, and its events."""
    algorithm = "ppo" if recipe == PPO else "grpo"
    sizes = [own.replace("grpo", algorithm) for own in SHORT]
    arguments = one_process.training(folder, *sizes, COIN, *overrides, recipe=recipe)
    folder.mkdir(exist_ok=True)
    prepare = partial(events.record, folder / "events", slow_updates)
    result = one_process.run(*arguments, engine=engine, prepare=prepare, status=status)
    return result.stderr, (folder / "events").read_text().split()


def of_steps(happened):
    """The policy's passes and updates and the logged rows, from the first update to the third."""
    kept = [own for own in happened if own.startswith(("policy.forward", "policy.step", "log."))]
    updates = [index for index, own in enumerate(kept) if own == "policy.step"]
    return " ".join(own.removeprefix("policy.") for own in kept[updates[0] : updates[2] + 1])


def test_an_asynchronous_update_starts_before_the_engine_has_finished_its_refit(tmp_path):
    steps = "grpo={max_num_steps:3,mismatch_breakdown:{period:0}}"  # a breakdown samples, and so waits for the engine
    _, happened = run(tmp_path, "events:WaitsForTheTrainer", DRAINING, steps, recipe=ASYNC)
    assert of_steps(happened) == "step forward_backward forward log.1 step forward_backward forward log.2 step"
    metrics = read_metrics(tmp_path)
    assert series(metrics, "step") == [1, 2, 3] and series(metrics, "train/max_trajectory_age") == [0, 1, 1]
    for name in ("train/refit_probe_error", "train/fresh_logprob_error"):
        assert len(set(errors := series(metrics, name))) == 3 and max(errors) < 1e-3
    assert len(list(tmp_path.glob("exp_001/train*"))) == 3


def test_a_batch_that_is_ready_early_is_packed_before_the_refit_and_trained_alike(tmp_path):
    settings = ["grpo={max_num_steps:4,mismatch_breakdown:{period:0}}", DRAINING, "policy.generation.max_new_tokens=1"]
    dumps = f"grpo.rollout_dumps={{write_dir:'{tmp_path}/dumps'}}"
    _, happened = run(tmp_path / "ahead", None, *settings, dumps, recipe=ASYNC, slow_updates=4)
    assert happened.count("pack") == 4
    run(tmp_path / "dumped", None, *settings, dumps.replace("write", "read"), recipe=ASYNC)
    ahead, dumped = (read_metrics(tmp_path / name) for name in ("ahead", "dumped"))
    for name in ("train/reward", "train/grad_norm", "train/advantages/max", "train/max_trajectory_age"):
        assert series(ahead, name) == series(dumped, name)


@pytest.mark.parametrize("overrides", [[OFFLOADING], pytest.param([], marks=NIGHTLY)])
def test_colocated_rollouts_start_before_the_engine_has_scored_the_probe(tmp_path, overrides):
    _, happened = run(tmp_path, "events:WaitsForRollouts", *overrides, "grpo.max_num_steps=3")
    assert of_steps(happened) == "step forward log.1 forward_backward step forward log.2 forward_backward step"
    assert len(series(read_metrics(tmp_path), "train/refit_probe_error")) == 3


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        (ASYNC, [DRAINING, LENIENT]),
        pytest.param(ASYNC, [], marks=NIGHTLY),
        pytest.param(ASYNC, [DRAINING, "policy.train_global_batch_size=16"], marks=NIGHTLY),
        pytest.param(ASYNC, [DRAINING, "grpo.overlong_filtering=true"], marks=NIGHTLY),
        pytest.param(ASYNC, [LENIENT, "grpo={val_period:2,max_val_samples:2}"], marks=NIGHTLY),
        (TINY, [OFFLOADING, "policy.generation.cpu_replicas=2"]),
        pytest.param(TINY, [LENIENT, "grpo={val_period:2,max_val_samples:2}"], marks=NIGHTLY),
        pytest.param(TINY, ["grpo.max_num_steps=2"], marks=NIGHTLY),
        pytest.param(PPO, [LENIENT, "ppo.policy_training_start_step=9"], marks=NIGHTLY),
    ],
)
def test_after_a_wrong_refit_nothing_is_updated_saved_or_logged(tmp_path, recipe, overrides):
    saving = f"checkpointing={{enabled:true,save_period:9,checkpoint_dir:'{tmp_path}/saved'}}"
    steps = f"{'ppo' if recipe == PPO else 'grpo'}.max_num_steps=5"
    errors, happened = run(tmp_path, "faults:TransposesVersion2", saving, steps, *overrides, recipe=recipe, status=1)
    assert "The refit to version 2 failed: engine 0 and the trainer disagree on the probe" in errors
    assert "Traceback" not in errors
    since = happened[len(happened) - happened[::-1].index("engine.wake") :]
    assert not [own for own in since if own.endswith("step")]
    metrics = read_metrics(tmp_path)
    assert series(metrics, "step") == [1, 2] and "train/refit_probe_error" in metrics[0]
    assert not {"train/refit_probe_error", "validation/reward"} & metrics[1].keys()
    assert [own.progress().total_steps for own in newest_first(tmp_path / "saved")] == [2]
