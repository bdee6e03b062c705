import gc
import os
from pathlib import Path

import pytest

from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.distributed.network import restrict_connections
from nemo_rl.policy.compat.imports import import_megatron

os.environ.pop("RAY_ADDRESS", None)
restrict_connections(ClusterConfig())
HAS_GPU = Path("/dev/nvidiactl").exists()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read as Triton is imported
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # as in a CPU rank
gc.set_threshold(200_000)  # as the command line does
import_megatron()


def pytest_addoption(parser):
    parser.addoption("--nccl", action="store_true", help="run the layout tests on this machine's GPUs")
    parser.addoption("--nightly", action="store_true", help="also run the variants that CI has no time for")


def pytest_runtest_setup(item):
    if item.get_closest_marker("nightly") and not item.config.getoption("--nightly"):
        pytest.skip("needs --nightly")
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


def pytest_xdist_auto_num_workers(config):
    """Two for the whole suite. Chosen files, and the GPU's tests, run in this process."""
    return 0 if config.option.file_or_dir or config.option.markexpr == "gpu" else 2


@pytest.fixture(scope="session")
def shared_data():
    """Public data sets and model configs, which are kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A tiny checkpoint's folder, by family."""
    from tests.support.models import Checkpoints

    return Checkpoints(tmp_path_factory.mktemp("models"))
