"""Starting Ray, or joining it, with no connection that the recipe did not ask for and no process left behind."""

import contextlib
import ctypes
import logging
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private import ray_constants, services, worker

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.distributed.network import joins_a_cluster
from nemo_rl.distributed.overrides import overriding
from nemo_rl.tracking.phases import phase

_PR_SET_CHILD_SUBREAPER = 36
_DEATHS = ("A worker died or was killed", "Raylet is terminated")


@contextlib.contextmanager
def ray_cluster(cluster: ClusterConfig) -> Iterator[None]:
    if cluster.in_process:
        yield
        return
    local = not joins_a_cluster(cluster)
    assert not (local and ray_constants.ENABLE_RAY_CLUSTER), "restrict_connections must come before Ray's import"
    with tempfile.TemporaryDirectory(prefix="nemo-rl-home-") as home, reaping(), _no_reports_of_deaths():
        try:
            if local:
                with phase("starting Ray"), scratch_home(Path(home)), new_sessions():
                    ray.init(
                        address="local",
                        _node_ip_address="127.0.0.1",
                        num_cpus=0,  # workers are placed by device; with CPUs to offer, Ray would start idle ones
                        num_gpus=None if cluster.gpus_per_node else 0,
                        object_store_memory=psutil.virtual_memory().total // 16,
                        include_dashboard=False,
                        log_to_driver=False,
                        logging_level=logging.ERROR,
                    )
            else:
                try:
                    # Ray puts our working folder first on the workers' path, where a checkout would hide a snapshot.
                    with phase("joining the Ray cluster"), contextlib.chdir(home):
                        ray.init(address="auto", log_to_driver=False, logging_level=logging.ERROR)
                except ConnectionError:
                    cause = f"The recipe needs a running Ray cluster of {cluster.num_nodes} nodes, and none answers."
                    remedy = "Use `nemo-rl submit`, or start one and run this on its head node."
                    raise refuse("cluster.num_nodes", cause, remedy) from None
            yield
        finally:
            ray.shutdown()


def _no_reports_of_deaths() -> contextlib.AbstractContextManager[None]:
    """Ray would report the workers that we end as crashes. The supervisor reports those that really are."""
    show = worker.print_to_stdstream

    def unless_a_death(data: dict[str, Any], ignore_prefix: bool) -> None:
        if not any(line.startswith(_DEATHS) for line in data["lines"]):
            show(data, ignore_prefix)

    return overriding(vars(worker), "print_to_stdstream", unless_a_death)


def new_sessions() -> contextlib.AbstractContextManager[None]:
    """Patches Ray, which has no such option, to start its processes in new sessions. They still die with this one.

    `timeout` and a terminal signal the whole process group, and Ray must outlive that for the run to save.
    """
    return overriding(vars(services), "ConsolePopen", partial(services.ConsolePopen, start_new_session=True))


def scratch_home(home: Path) -> contextlib.AbstractContextManager[None]:
    """Ray's head asks three clouds' metadata servers where it runs, opt-out or not, unless HOME has this file."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return overriding(os.environ, "HOME", str(home))


@contextlib.contextmanager
def reaping() -> Iterator[None]:
    """Ends every process that was started inside, orphans included: a killed engine leaves its children behind."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    me = psutil.Process()
    earlier = set(me.children(recursive=True))
    try:
        yield
    finally:
        ours = []
        for process in set(me.children(recursive=True)) - earlier:
            with contextlib.suppress(psutil.Error):
                if "resource_tracker" not in " ".join(process.cmdline()):  # Python's own, which ends with us
                    process.kill()
                    ours.append(process)
        psutil.wait_procs(ours, timeout=5)
