"""`train --multirun`."""

import os
import re
import shlex
import signal

import pytest

from nemo_rl.tracking.status import read_status
from tests.functional.test_experiments import LR
from tests.functional.test_finished_work import SMALL, train
from tests.functional.test_resume import everything
from tests.support import one_process
from tests.support.processes import has_logged, running, survivors, wait_until
from tests.support.recipes import command, read_metrics, series

pytestmark = pytest.mark.slow
REWARDS = "env.letters.reward=tests.support.rewards.always_raises,tests.support.mishaps.parity"


def states(output):
    return re.findall(r"(?m)^[* ]  \S+ +(finished|failed|paused|interrupted|not started) ", output)


def test_a_sweep_outlasts_a_failure_skips_what_has_finished_and_prints_a_command_that_branches(tmp_path):
    sweep = "-m", REWARDS, "checkpointing.metric_name=train:reward", f"grpo.rollout_dumps.write_dir={tmp_path}/dumps"
    result = train(tmp_path, *sweep, status=1)
    assert states(result.stdout) == ["failed", "finished"] and "1 of 2 runs failed" in result.stderr
    folder = tmp_path / "reward=tests.support.mishaps.parity"
    assert (tmp_path / "dumps" / folder.name / "step_3.parquet").exists()
    best = max(series(read_metrics(folder), "train/reward"))
    assert re.search(rf"(?m)^\*.* finished +3 +{best:.4g} .*{folder}$", result.stdout)
    assert f"nemo-rl dashboard {tmp_path}\n" in result.stdout

    again = train(tmp_path, *sweep, status=1).stdout
    assert "Nothing to do" in again and again.endswith(result.stdout[result.stdout.index("* The best") :])
    one_process.run(*shlex.split(again.splitlines()[-1])[1:])
    assert series(read_metrics(f"{folder}-branch"), "step") == [4, 5, 6]


def test_no_run_starts_unless_all_pass_their_checks(tmp_path):
    assert "num_prompts_per_step = -1" in train(tmp_path, "-m", "grpo.num_prompts_per_step=2,-1", status=2).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.nightly
def test_a_run_of_a_sweep_is_the_run_that_it_would_be_alone(tmp_path):
    train(tmp_path / "sweep", "-m", f"{LR}=0.01,0.001")
    train(tmp_path / "alone", f"{LR}=0.001")
    (tmp_path / "sweep/lr=0.001/saved").symlink_to(tmp_path / "sweep/saved/lr=0.001")
    assert everything(tmp_path / "sweep/lr=0.001") == everything(tmp_path / "alone")


@pytest.mark.nightly
def test_runs_that_never_save_are_trained_again_only_with_other_settings(tmp_path):
    sweep = "-m", "checkpointing.enabled=false", "grpo.max_num_steps=1"
    train(tmp_path, *sweep, "grpo.seed=1,2")
    assert train(tmp_path, *sweep, "grpo.seed=1,2,3").stdout.count("Nothing to do") == 2
    assert "Nothing to do" not in train(tmp_path, *sweep, "grpo.seed=1,2", f"{LR}=0.1").stdout


@pytest.mark.nightly
@pytest.mark.parametrize(("send", "number", "status"), [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGTERM, 0)])
def test_a_signal_stops_the_sweep_and_the_same_command_resumes_it(tmp_path, send, number, status):
    saving = f"checkpointing={{enabled:true,checkpoint_dir:'{tmp_path}/saved'}}"
    sweep = "-m", "grpo.seed=1,2", "grpo.max_num_steps=20"
    with running(command(tmp_path, *SMALL, saving, *sweep)) as process:
        wait_until(has_logged(tmp_path / "seed=1"), process)
        started = process.children(recursive=True)
        send(process.pid, number)
        assert process.wait(300) == status and process.stderr.read() == ""
    assert not survivors(started) and not (tmp_path / "seed=2").exists()
    assert read_status(tmp_path / "seed=1").phase == "paused"
    output = train(tmp_path, *sweep).stdout
    assert output.count("Resumed from") == 1 and states(output) == ["finished", "finished"]
