import gc
import os
import signal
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
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would the runs it starts
gc.set_threshold(200_000)  # as the command line does
import_megatron()


def pytest_addoption(parser):
    parser.addoption("--nccl", action="store_true", help="run the layout tests on this machine's GPUs")
    parser.addoption("--nightly", action="store_true", help="also run the tests of the nightly tier")


def pytest_configure(config):
    """Without -m, it is the first tier, or all that the named files can run with nothing more installed."""
    names_files = any(".py" in argument for argument in config.getoption("file_or_dir", []))
    left_out = ["gpu", "vllm", "slurm", "kubernetes", "browser", *["slow", "nightly"] * (not names_files)]
    config.option.markexpr = config.option.markexpr or " and ".join(f"not {mark}" for mark in left_out)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share fixtures that are costly, so they go to one worker."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_runtest_setup(item):
    if item.get_closest_marker("nightly") and not item.config.getoption("--nightly"):
        pytest.skip("needs --nightly")
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


def pytest_xdist_auto_num_workers(config):
    """Two for the whole suite. Chosen files, and the GPU's tests, run in this process."""
    return 0 if config.getoption("file_or_dir", None) or config.option.markexpr == "gpu" else 2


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
