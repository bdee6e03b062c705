import os
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
import ray
from ray._private import services, worker

from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.distributed.ray_cluster import new_sessions, ray_cluster, scratch_home
from tests.support.processes import wait_until


@pytest.mark.parametrize("is_patched", [True, False])
def test_ray_starts_its_processes_in_new_sessions_only_under_the_patch(is_patched):
    """This fails when Ray starts them another way, and when it no longer needs the patch."""
    with new_sessions() if is_patched else nullcontext():
        process = services.start_ray_process(["sleep", "60"], "raylet", fate_share=False).process
    try:
        assert os.getsid(process.pid) == (process.pid if is_patched else os.getsid(0))
    finally:
        process.kill()
        process.wait()
    assert isinstance(services.ConsolePopen, type)


def test_home_has_rays_bootstrap_file_inside_the_block_and_comes_back_after_an_error(tmp_path):
    before = Path.home()
    with pytest.raises(ConnectionError), scratch_home(tmp_path):
        assert Path("~/ray_bootstrap_config.yaml").expanduser().read_text() == "{}"
        raise ConnectionError
    assert Path.home() == before != tmp_path


@pytest.mark.slow
@pytest.mark.nightly
def test_ray_does_not_report_a_worker_that_was_ended(capsys, monkeypatch):
    with ray_cluster(ClusterConfig(gpus_per_node=0)), monkeypatch.context() as patch:
        show, seen = worker.print_to_stdstream, []
        patch.setattr(worker, "print_to_stdstream", lambda data, **how: [show(data, **how), seen.append(data)])
        actor = ray.remote(num_cpus=0)(type("Idle", (), {"pid": lambda _: os.getpid()})).remote()
        os.kill(ray.get(actor.pid.remote()), signal.SIGKILL)
        wait_until(lambda: "worker died" in str(seen), seconds=120)
        show({"lines": ["The disk is full."], "pid": "raylet", "is_err": False}, ignore_prefix=False)
    output = capsys.readouterr().out
    assert "worker died" not in output and "The disk is full." in output
