import os
import subprocess

import psutil

from nemo_rl.suites.local import run_within


def test_a_script_that_outlasts_its_time_is_ended_with_a_child_that_ignores_the_request(tmp_path, monkeypatch):
    child, wait = tmp_path / "child", subprocess.Popen.wait

    def once_the_child_runs(process, timeout=None):
        while not child.exists():
            assert process.poll() is None
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", once_the_child_runs)
    script = '(trap "" TERM; echo $BASHPID >"$1.new"; mv "$1.new" "$1"; exec sleep 600) & wait'
    with (tmp_path / "output").open("w") as output:
        run_within(["bash", "-c", script, "-", str(child)], dict(os.environ), 0.06, output)
    assert "time limit of 0.001 min" in (tmp_path / "output").read_text()
    try:
        left = psutil.Process(int(child.read_text()))
        assert not psutil.wait_procs([left], timeout=5)[1] or left.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass
