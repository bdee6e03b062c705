"""What a job knows about its time and its nodes, and what `nemo-rl status` makes of its files."""

import time

import pytest

from nemo_rl.algorithms.deadline import Deadline
from nemo_rl.distributed.preflight import suspects
from nemo_rl.errors import RunError, UserError
from nemo_rl.launch.overview import find_runs, overview
from nemo_rl.tracking.status import StatusFile


@pytest.mark.parametrize(
    ("save", "earlier_step", "saves", "stops_at"),
    [(1, 0, True, 56), (10, 0, True, 36), (1, 20, True, 36), (1, 0, False, 100)],
)
def test_a_60_minute_job_stops_by_its_measured_times(tmp_path, monkeypatch, save, earlier_step, saves, stops_at):
    (tmp_path / "end_time").write_text(f"{64 * 60}\n")
    monkeypatch.setenv("NEMO_RL_JOB_DIR", str(tmp_path))
    minute = 20
    monkeypatch.setattr(time, "time", lambda: (minute + 4) * 60)
    deadline = Deadline(None, earlier_step * 60, saves)
    while minute < 100 and not deadline.is_near(save * 60):
        minute += 4
    assert (minute, deadline.reached, deadline.has_time_limit) == (stops_at, saves, saves)


@pytest.mark.parametrize(
    ("failed_pairs", "expected"), [("00110", [2]), ("10001", [4]), ("00100", [1, 2]), ("000", [0, 1, 2])]
)
def test_a_failed_all_reduce_is_pinned_on_the_node_that_fails_with_both_neighbours(failed_pairs, expected):
    assert suspects([pair == "1" for pair in failed_pairs]) == expected


def test_status_shows_a_run_without_slurm_from_its_steps_to_its_failure(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    (run := tmp_path / "lr=1").mkdir()
    status = StatusFile(run, last_step=9)
    status.update(step=3, phase="generation", longest_step_s=7)
    status.saved(run / "step_2", 5)
    assert find_runs(tmp_path) == [run]
    assert all(text in str(overview(run)) for text in ("phase        generation", "3 of 9", "step_2"))
    status.update(pid=2**22 + 1)
    assert overview(run).phase == "killed during generation"
    with pytest.raises(RunError), status.recording_failure():
        raise RunError("engine 0 died")
    assert (overview(run).phase, overview(run).first_error) == ("failed", "engine 0 died")
    earlier = StatusFile(run, last_step=9).earlier
    assert (earlier.longest_step_s, earlier.longest_save_s, overview(run).first_error) == (7, 5, None)


@pytest.mark.parametrize("name", ["status.json", "submission.json"])
@pytest.mark.parametrize(("text", "expected"), [("{", "damaged"), ('{"format_version": 2}', "later release")])
def test_status_names_a_file_that_it_cannot_read(tmp_path, name, text, expected):
    with pytest.raises(UserError, match="no run was submitted or started here"):
        find_runs(tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=f"{name}: .*{expected}"):
        overview(tmp_path)
