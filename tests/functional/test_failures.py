"""Whole runs that must stop, and say why."""

import os
import signal

import pytest

from tests.support import one_process
from tests.support.processes import has_logged, running, survivors, wait_until, writers_of
from tests.support.recipes import SHORT, broken, command, failure

slow = pytest.mark.slow
O_PROJ = "model.layers.1.self_attn.o_proj.weight"


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("SkipsATensor", f"version 1 failed: engine 0 never received {O_PROJ}"),
        ("TransposesInTransit", f"another checksum than the sender's for {O_PROJ}"),
        ("KeepsOldWeights", "version 1 failed: engine 0 kept its old weights"),
        ("TransposesInTheLoader", "version 0 failed: engine 0 and the trainer disagree on the probe"),
        ("SamplesTooHot", "At step 1 the sampler and the trainer disagree"),
    ],
)
def test_a_broken_engine_stops_the_run(tmp_path, engine, expected):
    assert expected in one_process.failure(tmp_path, engine=f"faults:{engine}")


@slow
def test_an_engine_that_raises_is_named(tmp_path):
    expected = "engine 0 on 127.0.0.1 failed in generate: MemoryError: out of cache blocks"
    assert expected in failure(broken("faults:Raises", tmp_path))


@slow
def test_an_engine_that_hangs_is_named(tmp_path):
    assert "engine 0 on 127.0.0.1 gave no answer in generate" in failure(
        broken("faults:Hangs", tmp_path, "cluster.timeout_s=90")
    )


@slow
@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a GPU")  # noqa: PTH110
def test_more_gpus_than_the_node_has_are_refused_with_both_numbers(tmp_path):
    assert "wants 2 GPUs a node, and 127.0.0.1 has 0" in failure(command(tmp_path, "cluster.gpus_per_node=2"), status=2)


@pytest.mark.parametrize("victim", ["policy rank 1", pytest.param("Ctrl-C", marks=slow)])
def test_a_death_ends_the_run_with_no_process_left(tmp_path, victim):
    ranks = 2 if "policy" in victim else 1
    with running(command(tmp_path, *SHORT, "grpo.max_num_steps=9999", f"cluster.cpu_ranks={ranks}")) as driver:
        wait_until(has_logged(tmp_path), driver)
        family = driver.children(recursive=True)
        sockets = [connection for process in [driver, *family] for connection in process.net_connections()]
        assert {end.ip.removeprefix("::ffff:") for own in sockets for end in (own.laddr, own.raddr) if end} == {
            "127.0.0.1"
        }
        if victim == "Ctrl-C":
            os.killpg(driver.pid, signal.SIGINT)
        else:
            writers_of(f"{victim.replace(' ', '-')}.log", family)[0].kill()
        _, errors = driver.communicate(timeout=30)
    assert driver.returncode == (130 if victim == "Ctrl-C" else 1) and "Traceback" not in errors
    assert victim == "Ctrl-C" or f"{victim} on 127.0.0.1 died" in errors
    assert survivors(family) == []
