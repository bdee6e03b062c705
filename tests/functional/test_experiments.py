"""A resume continues the same experiment, or is refused."""

import json
import os
import shutil
from functools import partial

import pytest

from nemo_rl.tracking.status import read_status
from tests.functional.test_finished_work import saved_steps, train
from tests.support import one_process
from tests.support.recipes import SHORT, read_metrics, series

LR = "policy.megatron_cfg.optimizer.lr"


def on(file, steps=2):
    source = f"dataset_name:ResponseDataset,data_path:'{file}',split_validation_size:0"
    return f"data={{shuffle:false,train:{{{source}}}}}", f"grpo={{max_num_steps:{steps},val_at_end:false}}"


def set_variable(name, value):
    os.environ[name] = str(value)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """a.jsonl and b.jsonl, and in `run`, two steps on the first."""
    folder = tmp_path_factory.mktemp("experiments")
    for name in "ab":
        rows = [json.dumps({"input": name * count}) for count in range(1, 21)]
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    train(folder / "run", *on(folder / "a.jsonl"))
    return folder


@pytest.fixture
def run(files, tmp_path):
    return shutil.copytree(files / "run", tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("file", "steps", "change", "expected"),
    [
        ("b", 9, "grpo.seed=1", "allowed_changes=[grpo.seed,data]"),
        ("a", 2, f"{LR}=1e-5", "lr: 0.0003 -> 1e-05"),
        ("b", 9, "grpo.seed=42", "the training data: 20 rows"),
        ("a", 2, "policy.generation.max_new_tokens=3", "Nothing would be trained"),
        ("a", 9, "checkpointing.checkpoint_dir={run}/saved/step_2", "the place of one checkpoint"),
    ],
)
def test_another_experiment_in_the_folder_is_refused_and_touches_nothing(files, run, file, steps, change, expected):
    before = contents(run)
    assert expected in train(run, *on(files / f"{file}.jsonl", steps), change.format(run=run), status=2).stderr
    assert contents(run) == before


def test_a_job_that_finds_the_run_finished_says_so_and_starts_no_worker(files, run):
    result = train(run, *on(files / "a.jsonl"), prepare=partial(set_variable, "NEMO_RL_JOB_DIR", run))
    assert "Nothing to do" in result.stdout and "has reached grpo.max_num_steps" in result.stdout
    assert (run / "finished").exists() and (read_status(run).phase, read_status(run).step) == ("finished", 2)
    assert not (run / "exp_002").exists()


@pytest.mark.slow
@pytest.mark.nightly
def test_other_data_that_is_allowed_starts_at_its_first_row(files, run):
    train(run, *on(files / "b.jsonl", 3), "checkpointing.allowed_changes=[data]")
    samples = map(json.loads, (run / "exp_002/train_data_step3.jsonl").read_text().splitlines())
    assert {own["prompt"] for own in samples} == {"b", "bb"} and saved_steps(run) == [3, 2]


@pytest.mark.slow
@pytest.mark.nightly
def test_a_resumed_run_does_not_continue_the_metrics_of_another_in_its_log_folder(files, run):
    train(run, *on(files / "b.jsonl"), f"checkpointing.checkpoint_dir={run}/other")
    others = read_metrics(run)
    train(run, *on(files / "a.jsonl", 3))
    assert series(read_metrics(run), "step") == [1, 2, 3]
    assert list(map(json.loads, (run / "earlier_001/earlier_metrics.jsonl").read_text().splitlines())) == others


@pytest.mark.slow
def test_a_finished_run_gets_its_own_metrics_back_and_notices_an_edited_reward(tmp_path):
    (file := tmp_path / "graded.py").write_text("def reward(attempt):\n    return len(attempt.response)\n")

    def train(folder, steps, status=0):
        keys = [
            f"env.letters.reward={file}:reward",
            f"checkpointing={{enabled:true,checkpoint_dir:{tmp_path / folder}}}",
        ]
        return one_process.run(
            *one_process.training(tmp_path, *SHORT, *keys, f"grpo.max_num_steps={steps}"), status=status
        )

    train("first", 2)
    train("second", 1)
    assert "Nothing to do" in train("first", 2).stdout and series(read_metrics(tmp_path), "step") == [1, 2]
    file.write_text(file.read_text() + "# mended\n")
    assert "the code in graded.py has been edited" in train("first", 2, status=2).stderr
    assert "the code in graded.py has been edited" in train("first", 3).stdout
