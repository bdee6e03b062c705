"""`nemo-rl node`, with real Ray."""

import json
import os
import socket
import subprocess

import pytest

from nemo_rl.launch.exits import NODE_LOST, PAUSED, STOPPED
from tests.functional.test_resume import everything
from tests.support.gang import Gang
from tests.support.processes import wait_until
from tests.support.recipes import SHORT, TINY, megatron, read_metrics, series
from tests.support.slurm import ADDRESSES, separate_networks

pytestmark = pytest.mark.slow
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="makes network namespaces")
REWARD = """\
import json, time
from pathlib import Path

from nemo_rl.environments.toy import exact_answer


def reward(attempt):
    '''Waits, in the step after N, while there is a file hold-N.'''
    step = json.loads(Path("status.json").read_text())["step"]
    while Path(f"hold-{step}").exists():
        Path(f"held-{step}").touch()
        time.sleep(0.1)
    return exact_answer(attempt)
"""
TRAIN = ["--", "nemo-rl", "train", "--config", TINY, *SHORT, "grpo.max_num_steps=4", "logger.log_dir=."]
TRAIN += ["cluster={num_nodes:2,cpu_ranks:2}", "logger.monitor_gpus=false", "env.letters.reward=held.py:reward"]
TRAIN += ["checkpointing={enabled:true,save_period:2,checkpoint_dir:saved}", "++env.letters.timeout_s=3000"]
TRAIN += megatron(expert_model_parallel_size=2, env_vars="{OMP_NUM_THREADS:'1'}")
# What a run does when it saves and exits with steps left.
PAUSES = ["--", "bash", "-c", 'touch "$NEMO_RL_JOB_DIR/saved"']


@pytest.fixture
def gang(tmp_path):
    with Gang(tmp_path) as gang:
        yield gang


@pytest.fixture
def apart(tmp_path):
    (tmp_path / "held.py").write_text(REWARD)
    with separate_networks() as prefixes, Gang(tmp_path, ADDRESSES[0], prefixes) as gang:
        yield gang


def held_after(gang, step):
    (gang.folder / f"hold-{step}").touch()
    nodes = [gang.start(rank, *TRAIN) for rank in (1, 0)][::-1]
    gang.until((gang.folder / f"held-{step}").exists, *nodes)
    return nodes


@needs_root
def test_two_networks_train_and_resume_after_a_node_is_killed(apart, tmp_path):
    head, other = held_after(apart, 2)
    apart.until((tmp_path / "saved/step_2").exists, head, other)
    lines = str([process.cmdline() for process in apart.processes()])
    other.kill()
    again = apart.start(1, *TRAIN)  # it comes while the old head still lives, as a pod's replacement does
    assert apart.statuses(head) == [NODE_LOST] and "Lost rank 1, n1." in head.output()
    assert "state-dump" not in head.output()
    (tmp_path / "hold-2").unlink()

    head = apart.start(0, *TRAIN)
    assert apart.statuses(head, again) == [0, 0]
    assert "Preflight passed on 2" in head.output() and f"Resumed from {tmp_path}/saved/step_2" in head.output()
    metrics = read_metrics(tmp_path)
    assert series(metrics, "step") == [1, 2, 3, 4] and min(series(metrics, "train/grad_norm")) > 0
    assert [(tmp_path / f"logs/nodes/{name}/status").read_text() for name in ("job-logs", "job-1-logs")] == ["69", "0"]
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert apart.token.encode() not in written and apart.token not in lines
    wait_until(lambda: not apart.processes(), seconds=20)


@needs_root
@pytest.mark.nightly
def test_sigterm_on_one_node_or_on_all_saves_and_the_run_ends_as_if_unbroken(apart, tmp_path, tmp_path_factory):
    for step, signalled in [(0, [1]), (2, [0, 1])]:
        nodes = held_after(apart, step)
        for rank in signalled:
            os.killpg(nodes[rank].pid, 15)
        apart.until(lambda: "Got SIGTERM" in nodes[0].output(), *nodes)  # noqa: B023
        (tmp_path / f"hold-{step}").unlink()
        assert apart.statuses(*nodes) == [STOPPED] * 2 and (tmp_path / f"saved/step_{step + 1}").exists()
        assert json.loads((tmp_path / "status.json").read_text())["phase"] == "paused"
    assert apart.statuses(apart.start(0, *TRAIN), apart.start(1)) == [0, 0]
    with Gang(whole := tmp_path_factory.mktemp("unbroken")) as gang:
        (whole / "held.py").write_text(REWARD)
        assert gang.statuses(gang.start(0, *TRAIN), gang.start(1)) == [0, 0]
    assert everything(tmp_path) == everything(whole)


@pytest.mark.nightly
def test_nodes_that_come_and_go_wait_for_each_other_and_share_a_mistakes_status(gang, tmp_path):
    (tmp_path / "token").write_text(gang.token + "\n")
    early = gang.start(1, nodes=3)
    head = gang.start(0, "--", "nemo-rl", "train", "--config", TINY, "grpo.sed=1", nodes=3)
    gang.until(lambda: "Waiting" in head.output() and "Waiting" in early.output(), head, early)
    with socket.create_connection(gang.address):  # it says nothing
        early.kill()
        others = [gang.start(rank, "--token-file=token", nodes=3, env={"RAY_AUTH_TOKEN": ""}) for rank in (1, 2)]
        assert gang.statuses(head, *others) == [2, 2, 2]
    assert all("Did you mean" in node.output() and "Traceback" not in node.output() for node in (head, *others))
    assert head.output().count("Did you mean") == 1


@pytest.mark.nightly
def test_a_wrong_token_is_named_on_both_sides(gang):
    head = gang.start(0, "--start-timeout=8", "--", "true")
    gang.until(lambda: "Waiting" in head.output(), head)
    other = gang.start(1, "--start-timeout=1", env={"RAY_AUTH_TOKEN": "another-token-of-some-length"})
    assert gang.statuses(other) == [2] and "refused the token of n1" in other.output()
    assert gang.statuses(head) == [2] and "within 8 s. The token of 127.0.0.1 was refused" in head.output()


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("rank", "expected"), [(0, "Rank 1, 2 did not join within 1 s"), (2, "Rank 0 did not answer at 127.0.0.1:")]
)
def test_a_missing_node_is_named(gang, rank, expected):
    node = gang.start(rank, "--start-timeout=1", "--", "true", nodes=3)
    assert gang.statuses(node) == [NODE_LOST] and expected in node.output()


@pytest.mark.nightly
def test_nodes_that_disagree_on_their_number_are_refused(gang):
    nodes = gang.start(0, "--", "true"), gang.start(1, nodes=3)
    assert gang.statuses(*nodes) == [2, 2] and all("n1 has --nodes=3" in node.output() for node in nodes)


@pytest.mark.nightly
def test_a_killed_head_takes_its_command_and_the_other_node_with_it(gang, tmp_path):
    head, other = gang.start(0, "--", "sleep", "9999"), gang.start(1)
    gang.until((tmp_path / "logs/nodes/job-logs/driver.pid").exists, head, other)
    head.kill()
    assert gang.statuses(other) == [NODE_LOST] and "Lost rank 0" in other.output()
    wait_until(lambda: not gang.processes(), seconds=60)


@needs_root
@pytest.mark.nightly
def test_nodes_whose_link_goes_silent_both_exit(apart, tmp_path):
    head, other = apart.start(0, "--", "sleep", "9999"), apart.start(1)
    apart.until((tmp_path / "logs/nodes/job-logs/driver.pid").exists, head, other)
    subprocess.run([*apart.prefixes[1], "ip", "link", "set", "link1", "down"], check=True)
    assert apart.statuses(head, other) == [NODE_LOST] * 2


@pytest.mark.nightly
def test_runs_are_counted_anew_after_the_last_and_a_commands_own_75_is_final(gang):
    assert [gang.statuses(gang.start(0, "--runs=2", *PAUSES, nodes=1))[0] for _ in range(3)] == [PAUSED, 0, PAUSED]
    assert gang.statuses(gang.start(0, "--", "bash", "-c", f"exit {PAUSED}", nodes=1)) == [1]
    again = 'touch "$NEMO_RL_JOB_DIR/again"; false'
    assert gang.statuses(gang.start(0, "--", "bash", "-c", again, nodes=1)) == [NODE_LOST]


@pytest.mark.nightly
def test_a_command_is_ended_at_its_time_limit(gang):
    node = gang.start(0, "--time=1", "--", "sleep", "9999", nodes=1)
    assert gang.statuses(node) == [1] and "still running at its time limit of 1 min" in node.output()
