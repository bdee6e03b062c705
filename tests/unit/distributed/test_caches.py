import os

import pytest

from nemo_rl.distributed import caches
from nemo_rl.errors import RunError


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(caches, "_PARENT", tmp_path)
    monkeypatch.setattr(os, "environ", {"TRITON_CACHE_DIR": "/mine", "TMPDIR": "/shared"})
    return tmp_path / f"nemo-rl-cache-{os.getuid()}"


def test_caches_go_to_the_node_unless_the_user_has_placed_them(folder):
    caches.keep_compile_caches_on_this_node()
    assert (os.environ["TRITON_CACHE_DIR"], os.environ["VLLM_CACHE_ROOT"]) == ("/mine", str(folder / "vllm"))


def test_a_folder_that_others_can_write_is_not_run_from(folder):
    folder.mkdir()
    folder.chmod(0o777)
    with pytest.raises(RunError, match="only you can write"):
        caches.node_cache()
