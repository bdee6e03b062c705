"""Whatever ends a run, its last finished step is saved."""

import asyncio
import json
import os
import random
import signal
from collections import Counter
from functools import partial

import pytest

from nemo_rl.checkpointing.store import newest_first
from nemo_rl.config import load_config
from nemo_rl.config.files import read_recipe
from nemo_rl.errors import RunError, UserError
from tests.functional.test_resume import everything
from tests.support import mishaps, one_process
from tests.support.processes import has_logged, running, survivors, wait_until, writers_of
from tests.support.recipes import ROOT, SHORT, command, read_metrics, series

pytestmark = pytest.mark.slow
NIGHTLY = pytest.mark.nightly
UPDATES_A_STEP = 2
SMALL = [
    "grpo={max_num_steps:3,num_prompts_per_step:2,num_generations_per_prompt:4,val_period:2,max_val_samples:2}",
    "grpo={val_at_start:false,val_at_end:true}",
    "data.train.max_samples=64",
    "policy={train_global_batch_size:4,generation:{colocated:{offload_policy:true}}}",
    "loss_fn.reference_policy_kl_penalty=0.1",
    "env.letters.reward=tests.support.mishaps.parity",
]
VALIDATING, GENERATING = "rollout/validation.py:Validator.run", "rollout/batches.py:Batches._start_rounds"
IN_THE_LOOP = ("algorithms/", "rollout/", "runtime/")
KINDS = [RunError, UserError, KeyError, OSError, MemoryError, KeyboardInterrupt, SystemExit, asyncio.CancelledError]


def train(folder, *overrides, **options):
    saving = f"checkpointing={{enabled:true,checkpoint_dir:'{folder}/saved'}}"
    return one_process.run(*one_process.training(folder, *SMALL, saving, *overrides), **options)


def saved_steps(folder):
    return [own.progress().total_steps for own in newest_first(folder / "saved")]


def outcome(folder):
    """The weights and the optimizer's state, bit for bit, and what was logged."""
    metrics, _, tensors = everything(folder)
    return tensors, series(metrics, "step"), series(metrics, "validation/accuracy")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Its folder has the calls of a step that saves and validates."""
    folder = tmp_path_factory.mktemp("unbroken")
    within_the_step = ["checkpointing.save_period=2", "policy.megatron_cfg.checkpoint.async_save=false"]
    train(folder, *within_the_step, prepare=partial(mishaps.list_calls, 2, folder / "calls"))
    return folder


def fail_and_resume(folder, unbroken, function, number, kind, period):
    mishap = partial(mishaps.raise_at, 2, function, number, kind, folder / "updates")
    result = train(folder, f"checkpointing.save_period={period}", prepare=mishap, status=None)
    if result.returncode:
        updates = json.loads((folder / "updates").read_text())
        step, halfway = divmod(updates["ended"], UPDATES_A_STEP)
        if halfway or updates["begun"] > updates["ended"]:
            assert saved_steps(folder) == [], result.stdout  # no save was due before this step
        else:
            assert saved_steps(folder)[:1] == [step], result.stdout + result.stderr
        train(folder)
    assert outcome(folder) == outcome(unbroken)
    return result


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=NIGHTLY) for seed in range(2, 100))])
def test_any_exception_anywhere_in_a_step_leaves_the_last_finished_step_to_resume_from(tmp_path, unbroken, seed):
    """A reward's exceptions only mask an episode. The supervisor and the engines' queues carry the others."""
    rng, calls = random.Random(seed), Counter((unbroken / "calls").read_text().split())
    spared = ("environments/", "distributed/", "generation/client.py", "generation/embedded/queue.py")
    functions = sorted(name for name in calls if not name.startswith(spared))
    function = rng.choice([name for name in functions if name.startswith(IN_THE_LOOP) == bool(seed % 2)])
    fail_and_resume(
        tmp_path, unbroken, function, rng.randint(1, calls[function]), rng.choice(KINDS), rng.choice([2, 10])
    )


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("function", "number", "saved"),
    [("policy/trainer.py:Trainer._run", 2, [1]), ("policy/worker.py:PolicyWorker.forward_backward", 2, [])],
    ids=["in the reference's weights", "between two updates"],
)
def test_only_a_steps_own_weights_are_saved(tmp_path, unbroken, function, number, saved):
    result = fail_and_resume(tmp_path, unbroken, function, number, MemoryError, period=10)
    assert ("Saved step 1" in result.stdout, "Step 1 is not saved" in result.stdout) == (bool(saved), not saved)


def test_a_reward_that_raises_only_in_validation_loses_no_step_and_is_validated_once_mended(tmp_path):
    (tmp_path / "held.jsonl").write_text(json.dumps({"input": "abab", "output": "held out"}))
    overrides = [f"data.validation={{data_path:'{tmp_path}/held.jsonl',env_name:letters}}"]
    overrides += [
        "env.letters.reward=tests.support.mishaps.parity_unless_held_out",
        "data.train.split_validation_size=0",
    ]
    overrides += ["grpo={max_num_steps:6,val_period:0}", "checkpointing.save_period=10"]
    assert "KeyError" in train(tmp_path, *overrides, status=1).stderr
    trained = read_metrics(tmp_path)
    assert saved_steps(tmp_path) == [6] and series(trained, "step") == [1, 2, 3, 4, 5, 6]
    train(tmp_path, *overrides, prepare=mishaps.mend)
    *earlier, last = read_metrics(tmp_path)
    assert earlier == trained[:5] and last.items() > trained[5].items()
    assert newest_first(tmp_path / "saved")[0].progress().metrics["validation/accuracy"] == last["validation/accuracy"]


@pytest.mark.parametrize(
    ("function", "number", "status", "step"),
    [
        (GENERATING, signal.SIGTERM, 0, 2),
        pytest.param(VALIDATING, signal.SIGHUP, 0, 2, marks=NIGHTLY),
        pytest.param("policy/worker.py:PolicyWorker.step", signal.SIGINT, 130, 2, marks=NIGHTLY),
        pytest.param(GENERATING, signal.SIGINT, 130, 1, marks=NIGHTLY),
    ],
)
def test_a_signal_saves_and_leaves_the_validation_to_the_resumed_run(
    tmp_path, unbroken, function, number, status, step
):
    train(tmp_path, prepare=partial(mishaps.signal_at, 2, function, number), status=status)
    assert saved_steps(tmp_path) == [step] == series(read_metrics(tmp_path), "step")[-1:]
    assert not series(read_metrics(tmp_path), "validation/accuracy")
    train(tmp_path)
    assert outcome(tmp_path) == outcome(unbroken)


@pytest.mark.nightly
def test_a_written_checkpoint_is_committed_before_the_validation(tmp_path, unbroken):
    overrides = ["checkpointing={save_period:1,keep_top_k:1}", "policy.megatron_cfg.checkpoint.async_save=false"]
    train(tmp_path, *overrides, prepare=partial(mishaps.signal_at, 2, VALIDATING, signal.SIGKILL), status=-9)
    assert saved_steps(tmp_path) == [2, 1]
    train(tmp_path, *overrides)
    assert outcome(tmp_path) == outcome(unbroken)
    assert series(read_metrics(tmp_path), "train/reward") == series(read_metrics(unbroken), "train/reward")


@pytest.mark.nightly
def test_a_ranking_metric_that_a_step_lacks_does_not_end_the_run(tmp_path):
    output = train(tmp_path, "checkpointing={save_period:1,keep_top_k:1,metric_name:'train:reward/won'}").stdout
    assert saved_steps(tmp_path) == [3, 2, 1] and "No checkpoint has train:reward/won" in output


def test_only_test_recipes_never_save_and_no_two_others_share_a_folder(tmp_path):
    (tmp_path / "bare.yaml").write_text("policy: {model_name: a/b}\ndata: {train: {dataset_name: Sums}}")
    default = load_config(tmp_path / "bare.yaml").checkpointing
    recipes = [read_recipe(path).values for path in (ROOT / "examples/configs").rglob("*.yaml")]
    sections = [default.model_copy(update=own["checkpointing"]) for own in recipes]
    assert default.enabled
    assert all(saving.enabled or own["policy"]["random_init"] for saving, own in zip(sections, recipes, strict=True))
    folders = [own.checkpoint_dir for own in sections if own.enabled]
    assert len(set(folders)) == len(folders)


@pytest.mark.nightly
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130), (signal.SIGHUP, 0)])
def test_a_signal_to_the_whole_process_group_saves_and_leaves_no_process(tmp_path, number, status):
    saving = f"checkpointing={{enabled:true,save_period:9999,checkpoint_dir:'{tmp_path}/saved'}}"
    with running(command(tmp_path, *SHORT, saving, "grpo.max_num_steps=9999")) as driver:
        wait_until(has_logged(tmp_path), driver)
        family = driver.children(recursive=True)
        driver.send_signal(number)  # as `timeout` does it
        os.killpg(driver.pid, number)
        _, errors = driver.communicate(timeout=120)
    assert driver.returncode == status and "Traceback" not in errors, errors
    metrics = read_metrics(tmp_path)
    assert saved_steps(tmp_path) == [len(metrics)] and not any(series(metrics, "train/verifier_failures"))
    assert survivors(family) == []


@pytest.mark.nightly
def test_an_engine_that_is_lost_for_good_leaves_the_last_step_saved(tmp_path):
    saving = f"checkpointing={{enabled:true,save_period:9999,checkpoint_dir:'{tmp_path}/saved'}}"
    limits = ["grpo.max_num_steps=9999", "cluster.max_engine_restarts=0"]
    with running(command(tmp_path, *SHORT, saving, *limits, "policy.generation.colocated.enabled=false")) as driver:
        wait_until(has_logged(tmp_path), driver)
        writers_of("engine-0.log", driver.children(recursive=True))[0].kill()
        _, errors = driver.communicate(timeout=120)
    assert driver.returncode == 1 and "engine 0 on 127.0.0.1 died" in errors and "Traceback" not in errors, errors
    assert saved_steps(tmp_path) == [len(read_metrics(tmp_path))]
