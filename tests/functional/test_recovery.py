"""Whole runs on real Ray whose workers are killed or frozen."""

import signal

import pytest

from tests.support import one_process
from tests.support.processes import has_logged, running, survivors, wait_until, writers_of
from tests.support.recipes import HUNG_AFTER_S, SHORT, TINY, broken, command, lora, read_metrics, series

pytestmark = pytest.mark.slow


def test_after_faults_the_run_is_the_unbroken_one_until_the_restarts_are_used_up(tmp_path):
    settings = [*SHORT, "grpo.max_num_steps=999", "policy.generation.colocated.offload_policy=true"]
    saving = f"checkpointing={{enabled:true,save_period:2,checkpoint_dir:'{tmp_path}/saved'}}"
    limits = "cluster={heartbeat_timeout_s:12,max_policy_restarts:1}"
    faults = [("engine-0", signal.SIGKILL), ("policy-rank-0", signal.SIGSTOP), ("engine-0", signal.SIGSTOP)]
    seen = set()
    with running(command(tmp_path, *settings, saving, limits)) as driver:
        wait_until(has_logged(tmp_path), driver)
        for victim, fault in [*faults, ("policy-rank-0", signal.SIGKILL)]:
            goal = len(read_metrics(tmp_path)) + 4
            wait_until(lambda: len(read_metrics(tmp_path)) >= goal, driver)  # noqa: B023
            seen.update(family := driver.children(recursive=True))
            writers_of(f"{victim}.log", family)[0].send_signal(fault)
        _, errors = driver.communicate(timeout=60)
    assert driver.returncode == 1 and "restarted 1 time(s)" in errors and "Traceback" not in errors
    assert survivors(seen) == [] and "policy rank 0: silent" in (tmp_path / "exp_001/workers/stacks.txt").read_text()
    metrics = read_metrics(tmp_path)
    assert (metrics[-1]["train/engine_restarts"], metrics[-1]["train/policy_restarts"]) == (2, 1)
    unbroken = one_process.train(tmp_path / "unbroken", f"grpo.max_num_steps={len(metrics)}")
    for name in ("step", "train/reward", "train/grad_norm"):
        assert series(metrics, name) == pytest.approx(series(unbroken, name), rel=1e-3)


@pytest.mark.nightly
def test_an_engine_that_dies_in_a_refit_is_replaced_and_gets_the_base_too(tmp_path):
    overrides = ["--config", f"{TINY}-async", "policy.generation.cpu_replicas=2", *lora(target_modules="[o_proj]")]
    with running(broken("faults:DiesInARefit", tmp_path, "grpo.max_num_steps=4", *overrides)) as driver:
        _, errors = driver.communicate(timeout=HUNG_AFTER_S)
    assert driver.returncode == 0, errors
    metrics = read_metrics(tmp_path)
    assert series(metrics, "step") == [1, 2, 3, 4] and series(metrics, "train/engine_restarts")[-2:] == [1, 1]
    assert max(series(metrics, "train/fresh_logprob_error")) < 1e-3


@pytest.mark.nightly
@pytest.mark.parametrize("recipe", [TINY, f"{TINY}-async"])
def test_nothing_is_trained_on_that_an_engine_sampled_before_it_died_unproven(tmp_path, recipe):
    overrides = ["--config", recipe, "grpo.max_num_steps=5"]
    overrides += ["policy.megatron_cfg.optimizer.lr=1e-9"]  # so that age explains no error
    with running(broken("faults:DiesBeforeItAnswers", tmp_path, *overrides)) as driver:
        _, errors = driver.communicate(timeout=HUNG_AFTER_S)
    assert driver.returncode == 0, errors
    metrics = read_metrics(tmp_path)
    assert series(metrics, "step") == [1, 2, 3, 4, 5] and metrics[-1]["train/engine_restarts"] == 1
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.01
