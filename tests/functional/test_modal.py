"""The real modal client against a stand-in for its servers, and the functions' bodies on this machine."""

import json
import os
import pickle
import secrets
import shutil
import signal
import subprocess
import sys

import pytest

from tests.functional.test_node import REWARD
from tests.support.gang import Gang
from tests.support.modal_server import ModalStandIn
from tests.support.recipes import SHORT, TINY, environment, megatron, read_metrics, series
from tests.support.slurm import NEMO_RL

pytestmark = pytest.mark.slow
SECRET = secrets.token_hex(16)
RUN = ["--config", TINY, *SHORT, "grpo.max_num_steps=3", "logger.log_dir=.", "logger.monitor_gpus=false"]
RUN += ["env.letters.reward=held.py:reward", "++env.letters.timeout_s=3000"]
RUN += ["checkpointing={enabled:true,save_period:9,checkpoint_dir:saved}"]


class Workspace:
    """A laptop, a volume that is mounted where it lies, and the stand-in."""

    def __init__(self, folder, server, gang):
        self.folder, self.laptop, self.volume, self.server, self.gang = (
            folder,
            folder / "laptop",
            folder / "runs",
            server,
            gang,
        )

    def cli(self, *arguments, status=0, program=(NEMO_RL,)):
        env = environment() | self.server.env | {"HOME": str(self.folder), "HF_TOKEN": SECRET}
        result = subprocess.run([*program, *arguments], cwd=self.laptop, env=env, capture_output=True, text=True)
        assert result.returncode == status and "Traceback" not in result.stderr, result.stdout + result.stderr
        return result.stdout + result.stderr

    def status(self):
        return json.loads(self.cli("status", ".", "--json"))

    def start(self, prefix=(), **cluster):
        command, env = self.server.container(self.folder, **cluster)
        return self.gang.run([*prefix, *command], env | {"HF_TOKEN": SECRET, "HOME": str(self.folder)})


@pytest.fixture
def workspace(tmp_path):
    for name in ("laptop/private", "runs", ".config/nemo-rl"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "laptop/held.py").write_text(REWARD)
    (tmp_path / "laptop/.env").write_text(SECRET)
    section = {"image": "example.invalid/nemo-rl", "volumes": {str(tmp_path / "runs"): "runs"}, "secrets": ["hf"]}
    site = {"time": 60, "python": sys.executable, "modal": section | {"gpu": "H200"}}
    (tmp_path / ".config/nemo-rl/site.yaml").write_text(json.dumps(site))
    with ModalStandIn({"runs": tmp_path / "runs"}, ["hf"]).serving() as server, Gang(tmp_path) as gang:
        yield Workspace(tmp_path, server, gang)


def test_a_submitted_function_trains_and_no_secret_is_sent_or_written(workspace):
    run, server = [*RUN, "++cluster.in_process=true"], workspace.server
    assert "Submitted fc-1" in workspace.cli("submit", *run)
    assert workspace.status()["jobs"] == {"fc-1": "PENDING"}
    container = workspace.start()
    assert workspace.gang.statuses(container) == [0] and container.output().endswith("returned 0\n")
    server.returns("fc-1", 0)
    status = workspace.status()
    assert (status["jobs"], status["phase"], status["step"]) == ({"fc-1": "COMPLETED"}, "finished", 3)
    assert min(series(read_metrics(workspace.volume), "train/grad_norm")) > 0 and server.requests["VolumeCommit"]

    uploaded = {
        file.filename.rpartition("/")[2] for mount in server.requests["MountGetOrCreate"] for file in mount.files
    }
    assert {"recipe.yaml", "held.py"} < uploaded and ".env" not in uploaded
    (token,) = (
        request.env_dict["RAY_AUTH_TOKEN"] for request in server.requests.pop("SecretGetOrCreate") if request.env_dict
    )
    (workspace.laptop / ".env").unlink()
    written = [path.read_bytes() for path in workspace.folder.rglob("*") if path.is_file()]
    sent = [request.SerializeToString() for requests in server.requests.values() for request in requests]
    assert not any(secret.encode() in text for text in written + sent for secret in (SECRET, token))


@pytest.mark.nightly
def test_a_cluster_is_sent_as_the_dry_run_said_and_can_be_followed_and_cancelled(workspace):
    run, server = [*RUN, "cluster={num_nodes:2,gpus_per_node:8}", "--runs=3"], workspace.server
    said = json.loads(workspace.cli("submit", *run, "--dry-run").partition("Modal would get:")[2])
    assert not server.requests
    workspace.cli("submit", *run)
    function, gpus = server.function, server.function.resources.gpu_config
    assert pickle.loads(server.requests["FunctionMap"][0].pipelined_inputs[0].input.args) == ((), said["arguments"])
    assert (function._experimental_group_size, gpus.gpu_type, gpus.count, function.resources.rdma) == (
        2,
        "H200",
        8,
        True,
    )
    assert (function.timeout_secs, function.retry_policy.retries) == (90 * 60, 4) and "st-hf" in function.secret_ids
    assert [(mount.mount_path, mount.volume_id) for mount in function.volume_mounts] == [
        (str(workspace.volume), "vo-runs")
    ]

    assert "has not ended" in workspace.cli("submit", *run, status=2)
    server.logs = "step 1\n"
    assert workspace.cli("logs", ".") == "step 1\n" and "cancelled fc-1" in workspace.cli("cancel", ".")
    assert workspace.status()["jobs"] == {"fc-1": "FAILED: cancelled"}
    (workspace.laptop / "rows.jsonl").write_text('{"input": "a", "output": "b"}')
    refusal = workspace.cli("submit", *run, "+data.train.data_path=rows.jsonl", status=2)
    assert "modal volume put runs rows.jsonl /rows.jsonl" in refusal
    server.secrets.clear()
    assert "'hf' not found" in workspace.cli("submit", *run, status=2)


@pytest.mark.nightly
def test_prepare_is_a_function_without_gpus(workspace):
    workspace.server.returns("fc-1", 0)
    workspace.cli("prepare", *RUN, "cluster={num_nodes:2,gpus_per_node:8}")
    function = workspace.server.function
    assert (function.function_name, function._experimental_group_size, function.resources.gpu_config.count) == (
        "prepare",
        0,
        0,
    )
    container = workspace.start()
    assert workspace.gang.statuses(container) == [0] and "All of it loads" in container.output()


@pytest.mark.nightly
@pytest.mark.skipif(os.geteuid() != 0, reason="makes mount namespaces")
def test_containers_that_do_not_see_each_others_writes_save_at_preemption_and_resume(workspace):
    """The second container gets a copy of the volume as it starts, and each has a staging folder of its own."""
    volume, gang, folder = workspace.volume, workspace.gang, workspace.folder
    site = json.loads((file := folder / ".config/nemo-rl/site.yaml").read_text())
    (folder / "staging").mkdir()
    file.write_text(json.dumps(site | {"env": {"NEMO_RL_STAGING_DIR": str(folder / "staging")}}))
    # Modal has no clusters of CPUs.
    unchecked = (
        "from nemo_rl.launch.modal.launcher import ModalLauncher as M; M.check = print; import nemo_rl.cli.__main__"
    )
    run = [*RUN, "cluster={num_nodes:2,cpu_ranks:2}", *megatron(expert_model_parallel_size=2)]
    workspace.cli("submit", *run, program=[sys.executable, "-Pc", unchecked])

    def start():
        copy = shutil.copytree(volume, folder / f"copy-{len(gang.started)}")
        mounts = f'mount --bind {copy} {volume} && mount -t tmpfs none {folder}/staging && exec "$@"'
        prefixes = [[], ["unshare", "--mount", "bash", "-c", mounts, "container"]]
        cluster = [f"127.0.0.1:{gang.address[1]}", "127.0.0.1"]
        return [workspace.start(prefix, rank=rank, addresses=cluster) for rank, prefix in enumerate(prefixes)]

    (volume / "hold-1").touch()
    head, other = start()
    gang.until((volume / "held-1").exists, head, other)
    status = workspace.status()
    assert (status["jobs"], status["step"]) == ({"fc-1": "RUNNING, attempt 1"}, 1)
    other.send_signal(signal.SIGINT)
    gang.until(lambda: "Got SIGTERM" in head.output(), head, other)
    (volume / "hold-1").unlink()
    assert (
        gang.statuses(head, other) == [1, -signal.SIGINT] and "status 143, so Modal starts them again" in head.output()
    )

    head, other = start()
    assert gang.statuses(head, other) == [0, 0] and f"Resumed from {volume}/saved/step_2" in head.output()
    assert series(read_metrics(volume), "step") == [1, 2, 3] and not list((folder / "staging").iterdir())
