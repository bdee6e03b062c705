"""What a branch may start from, and where it may write. tests/functional/test_branching.py trains some."""

import shutil

import pytest

from nemo_rl.algorithms.resuming import ResumeCandidates
from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checkpointing.branch import branch_problems, find_parent
from nemo_rl.checkpointing.checkpoint import Checkpoint, Progress
from nemo_rl.config import load_config
from nemo_rl.errors import UserError
from nemo_rl.launch.job_paths import paths_of
from nemo_rl.models.model import read_model
from nemo_rl.tracking.identity import Identity
from tests.support.recipes import TINY, megatron, tiny
from tests.support.saving import store_at
from tests.unit.checkpointing.test_store import commit

BRANCH = ["checkpointing={enabled:true,checkpoint_dir:branch,resume_from:parent}", "logger.log_dir=branch-logs"]
DECAYED = megatron(scheduler="{lr_decay_style:linear,lr_decay_iters:20}", optimizer="{min_lr:0}")


@pytest.fixture(autouse=True)
def parent(tmp_path, monkeypatch):
    """Steps 10, 20 and 30, of which the second is the best."""
    monkeypatch.chdir(tmp_path)
    for step, accuracy in {10: 0.1, 20: 0.9, 30: 0.5}.items():
        metrics = {"validation/accuracy": accuracy}
        commit(store_at("parent"), step, metrics, consumed_samples=7, optimizer_updates=step, run_id="its-id")
    return tmp_path / "parent"


def find(*overrides, data="rows"):
    config = tiny(*BRANCH, *overrides)
    return ResumeCandidates.find(config, read_model(config.policy), data)


def save_a_step(*overrides):
    found = find(*overrides)
    own = commit(store_at("branch"), 40)
    own.write_state(Progress(40, data="rows"), found.settings)
    return own


@pytest.mark.parametrize(
    ("choice", "step"), [("resume_from=parent", 30), ("resume_from_best=true", 20), ("resume_from=parent/step_10", 10)]
)
def test_a_branch_starts_at_the_chosen_step_without_its_metrics_and_records_it(parent, choice, step):
    found = find(f"checkpointing.{choice}")
    assert found.start == Progress(step, consumed_samples=7, optimizer_updates=step, data="rows")
    assert found.settings["checkpointing"]["branched_from"] == {"checkpoint": f"{parent}/step_{step}", "step": step}


def test_a_branch_says_what_it_changes_and_what_it_leaves_behind(caplog):
    caplog.set_level("INFO")
    changes = ["checkpointing.resume_optimizer=false", "loss_fn.reference_policy_kl_penalty=0.1"]
    found = find(*changes, *megatron(optimizer="{optimizer:sgd}"), data="other rows")
    assert found.start == Progress(30, data="other rows")
    for expected in (
        "optimizer: adam -> sgd",
        "first prompt, since the training data is new",
        "reference model is still",
    ):
        assert expected in caplog.text
    assert find("checkpointing.resume_data_position=false").start == Progress(30, optimizer_updates=30, data="rows")


@pytest.mark.parametrize(
    ("overrides", "key", "expected"),
    [
        (["checkpointing.resume_from=parent/step_15"], "resume_from", "The run has step_10, step_20, step_30."),
        (["checkpointing.resume_from=parnet"], "resume_from", "no checkpoint here"),
        (["checkpointing={resume_from:parent/step_10,resume_from_best:true}"], "resume_from", "is one checkpoint"),
        (["checkpointing={resume_from:null,resume_optimizer:false}"], "resume_optimizer", "no effect without"),
        (["checkpointing.checkpoint_dir=parent"], "checkpoint_dir", "never writes"),
        (["checkpointing={checkpoint_dir:parent,resume_from:parent/step_10}"], "checkpoint_dir", "never writes"),
        ([f"logger.log_dir=./logs/{TINY}/"], "log_dir", "never writes"),
        (["logger.log_dir=parent"], "log_dir", "never writes"),
        (["logger.log_dir=parent/step_30/logs"], "log_dir", "never writes"),
        (["grpo.rollout_dumps.write_dir=parent"], "write_dir", "never writes"),
        (["grpo.max_num_steps=30"], "max_num_steps", "Set it to more than 30."),
        (["policy.precision=bfloat16"], "precision", "It changes the model"),
        (megatron(optimizer="{optimizer:sgd}"), "optimizer", "resume_optimizer=false"),
    ],
)
def test_a_mistake_is_reported_under_its_key(overrides, key, expected):
    (problem,) = branch_problems(tiny(*BRANCH, *overrides))
    assert problem.key.endswith(key) and expected in problem.cause + problem.remedy


def test_check_finds_a_missing_parent_unless_it_may_be_on_another_machine():
    (problem,) = Subject(TINY, [*BRANCH, "checkpointing.resume_from=parent/step_15"]).diagnose().errors
    assert problem.key == "checkpointing.resume_from"
    assert not Subject(TINY, [*BRANCH, "checkpointing.resume_from=/cluster/run/step_15"]).diagnose().errors


def test_the_parents_logs_are_known_after_they_have_moved(tmp_path):
    Identity(format_version=1, first_launch="exp_001", wandb_id="its-id").save(tmp_path / "branch-logs")
    assert [problem.key for problem in branch_problems(tiny(*BRANCH))] == ["logger.log_dir"]


def test_a_new_rate_that_the_schedule_has_left_behind_is_refused(parent):
    Checkpoint(parent / "step_30").write_state(Progress(30), tiny(*DECAYED).settings())
    faster = [*BRANCH, *DECAYED, *megatron(optimizer="{lr:0.01}")]
    with pytest.raises(UserError, match="reached min_lr at step 20"):
        find_parent(tiny(*faster))
    assert find_parent(tiny(*faster, *megatron(scheduler="{lr_decay_iters:31}")))


def test_a_damaged_parent_is_refused_and_neither_renamed_nor_passed_over(parent):
    (Checkpoint(parent / "step_30").tensors / "__0_0.distcp").write_bytes(b"")
    with pytest.raises(UserError, match=r"resume_from\n.*damaged"):
        find()
    assert (parent / "step_30").exists()


@pytest.mark.parametrize("named", ["parent", "./parent/step_30", "null"])
def test_a_branch_with_a_checkpoint_resumes_itself_without_its_parent(parent, named):
    own = save_a_step()
    shutil.rmtree(parent)
    found = find(f"checkpointing.resume_from={named}")
    assert found.chosen == own and found.settings == own.settings()
    assert load_config(own.folder / "config.yaml") == tiny(*BRANCH)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("checkpointing.resume_from=parent/step_10", "already holds a branch of .*parent/step_30"),
        ("checkpointing.resume_from_best=true", "began with false"),
        ("checkpointing.resume_optimizer=false", "began with true"),
        (f"logger.log_dir=logs/{TINY}", "never writes"),
        ("grpo.seed=1", "belongs to another experiment"),
    ],
)
def test_an_existing_branch_cannot_be_given_another_start(change, expected):
    save_a_step()
    with pytest.raises(UserError, match=expected):
        find(change)


def test_a_run_that_is_no_branch_is_not_resumed_as_one():
    commit(store_at("branch"), 40)
    with pytest.raises(UserError, match="holds a run that is no branch"):
        find()


def test_a_job_needs_the_parent_mounted_only_until_the_branch_has_saved(tmp_path):
    def keys():
        return [path.key for path in paths_of(tiny(*BRANCH), {}, tmp_path)]

    assert "checkpointing.resume_from" in keys()
    save_a_step()
    assert "checkpointing.resume_from" not in keys()
