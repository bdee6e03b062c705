import os
from contextlib import nullcontext
from pathlib import Path

import pytest
from ray._private import services

from nemo_rl.distributed.ray_cluster import new_sessions, scratch_home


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
