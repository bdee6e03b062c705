"""Whole runs that must stop, and say why."""

import json
import os
import signal

import pytest

from nemo_rl.records.dump import read_dump
from tests.support import one_process
from tests.support.processes import has_logged, running, survivors, wait_until, writers_of
from tests.support.recipes import SHORT, broken, command, failure, lora, read_metrics

pytestmark = pytest.mark.slow

O_PROJ = "model.layers.1.self_attn.o_proj.weight"


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("SkipsATensor", f"version 1 failed: engine 0 never received {O_PROJ}"),
        ("TransposesInTransit", f"another checksum than the sender's for {O_PROJ}"),
        ("KeepsOldWeights", "version 1 failed: engine 0 kept its old weights"),
        ("SkipsALayer", "version 1 failed: engine 0 kept its old weights in layer 1's MLP: it"),
        ("KeepsALayer", "version 1 failed: engine 0 kept its old weights in layer 1's attention and 1 more"),
        ("TransposesInTheLoader", "version 0 failed: engine 0 and the trainer disagree on the probe"),
        ("SamplesTooHot", "At step 1 the sampler and the trainer disagree"),
    ],
)
def test_a_broken_engine_stops_the_run(tmp_path, engine, expected):
    assert expected in one_process.failure(tmp_path, engine=f"faults:{engine}")


@pytest.mark.nightly
def test_an_engine_that_raises_is_named(tmp_path):
    expected = "engine 0 on 127.0.0.1 failed in collect: MemoryError: out of cache blocks"
    assert expected in failure(broken("faults:Raises", tmp_path))


@pytest.mark.nightly
def test_an_engine_that_hangs_is_named_with_where_everyone_was(tmp_path):
    errors = failure(broken("faults:Hangs", tmp_path, "cluster={timeout_s:60,max_engine_restarts:0}"))
    assert "engine 0 on 127.0.0.1 gave no answer in collect" in errors and "policy rank 0: idle" in errors


@pytest.mark.parametrize("adapter", [[], lora()], ids=["full", "lora"])
def test_a_gradient_that_is_not_finite_is_skipped_once_and_stops_the_run_when_it_repeats(tmp_path, adapter):
    prompts = ["ab" * 9 if step not in (2, 5, 6) else "e" * 18 for step in range(1, 8)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"input": own}) + "\n" for own in prompts))
    overrides = [
        f"data={{shuffle:false,train:{{dataset_name:ResponseDataset,data_path:'{tmp_path}/rows.jsonl',split_validation_size:0}}}}",
        "grpo={num_prompts_per_step:1,max_num_steps:7,normalize_rewards:false,nonfinite_gradient_window:2}",
        "grpo.num_generations_per_prompt=32",  # so that no group's rewards are all equal
        "env.letters.reward=tests.support.rewards.huge",
    ]
    errors = one_process.failure(tmp_path, *overrides, *adapter)
    assert "at step 6 is not finite" in errors and "neither was the one at step 5" in errors
    metrics = read_metrics(tmp_path)
    assert [row.get("train/skipped_updates", 0) for row in metrics] == [0, 1, 0, 0, 1]
    assert 0 < metrics[2]["train/grad_norm"] < 100  # so the weights and the moments came through
    assert max(row.trajectory.reward for row in read_dump(tmp_path / "exp_001/step_2.parquet")[1]) == 1e39


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a GPU")  # noqa: PTH110
def test_more_gpus_than_the_node_has_are_refused_with_both_numbers(tmp_path):
    assert "wants 2 GPUs a node, and 127.0.0.1 has 0" in failure(command(tmp_path, "cluster.gpus_per_node=2"), status=2)


@pytest.mark.parametrize("victim", ["policy rank 1", pytest.param("Ctrl-C")])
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
