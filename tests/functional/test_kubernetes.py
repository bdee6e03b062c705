"""`submit`, `status`, `logs`, `cancel` and `suite` against a real control plane, whose pods run as written."""

import base64
import json
import re
import shlex
import shutil
import signal
import tarfile
from io import BytesIO

import pytest
import yaml

from nemo_rl.errors import RunError, UserError
from nemo_rl.launch.job import Job, describe, submit
from nemo_rl.launch.launcher import launcher_for
from nemo_rl.launch.site import Site
from nemo_rl.launch.snapshot import snapshot_package
from nemo_rl.launch.sweep import literal
from tests.support.history import read_history
from tests.support.kubernetes.cluster import CLAIM, NAMESPACE, running_cluster
from tests.support.processes import wait_until
from tests.support.recipes import NEMO_RL, ROOT, SHORT, read_metrics, series
from tests.unit.suites.checkouts import add_script, commit, make_checkout

pytestmark = pytest.mark.kubernetes

TWO_NODES = "grpo-glm5.2-tiny-2n0g-megatron-short"
ODD = """it's "a b" $HOME $(NEMO_RL_RANK) $$(HOSTNAME) $$ `id`;* é"""
JUDGE_KEY = "judge-3f1c9a77e0b2"
# A step lasts until the test allows it, so that an eviction comes in the middle of a known one.
REWARD = """\
import json, os, pathlib, time

def score(attempt, note, key):
    pathlib.Path("seen.json").write_text(json.dumps([note, key[::-1]]))
    logs = pathlib.Path(os.environ["LOGS"])
    while (logs / "hold").exists() and (logs / "metrics.jsonl").exists() and (logs / "metrics.jsonl").stat().st_size:
        (logs / "held").touch()
        time.sleep(0.1)
    return len(attempt.response) % 3
"""
RECIPE = f"""\
defaults: {TWO_NODES}.yaml
data: {{train: {{prompt_file: prompt.txt}}}}
env:
  letters: {{reward: "judge.py:score", timeout_s: 900, options: {{key: "${{oc.env:JUDGE_API_KEY}}"}}}}
checkpointing: {{enabled: true, save_period: 100}}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("kubernetes")) as running:
        keys = {"stringData": {"JUDGE_API_KEY": JUDGE_KEY}}
        running.create({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, **keys})
        yield running


class Laptop:
    """It has the recipe, its reward and its prompt, and the pods see none of its files."""

    def __init__(self, cluster, folder, name):
        self.cluster, self.folder, self.name, self.run = cluster, folder, name, f"logs/{name}"
        self.logs = cluster.volume / self.run
        profile = cluster.profile(secrets=["keys"]) | {"env": {"LOGS": self.run}}
        files = {"site.yaml": yaml.dump(profile), "my.yaml": RECIPE, "judge.py": REWARD, "prompt.txt": "{}"}
        for file, text in files.items():
            (folder / file).write_text(text)
        self.logs.mkdir(parents=True)

    def nemo_rl(self, *words, **options):
        return self.cluster.run(*NEMO_RL, *words, cwd=self.folder, env={"JUDGE_API_KEY": JUDGE_KEY}, **options)

    def submit(self, *more, **options):
        folders = f"logger.log_dir={self.run}", f"checkpointing.checkpoint_dir=results/{self.name}"
        words = "--config=my.yaml", "--site=site.yaml", f"--name={self.name}", *SHORT, "grpo.max_num_steps=3", *folders
        return self.nemo_rl("submit", *words, literal("env.letters.options.note", ODD), *more, **options)

    def status(self):
        return json.loads(self.nemo_rl("status", self.run, "--json").stdout)

    def wait_for_the_second_step(self):
        def is_held():
            assert not self.cluster.job(self.name)["status"].get("conditions"), self.nemo_rl("logs", self.run).stdout
            return (self.logs / "held").exists()

        wait_until(is_held)
        (self.logs / "held").unlink()

    def release_once_signalled(self):
        """Returns what `status` said of the job meanwhile."""
        driver_log = self.cluster.volume / f"job_logs/{self.name}-001/{self.name}-logs/ray-driver.log"
        wait_until(lambda: "Got SIGTERM" in driver_log.read_text())
        state = self.status()["jobs"][self.name]
        (self.logs / "hold").unlink()
        return state


def test_a_laptops_run_trains_to_the_end_through_an_eviction_and_shows_no_secret(cluster, tmp_path):
    laptop = Laptop(cluster, tmp_path, "evicted")
    (laptop.logs / "hold").touch()
    said = laptop.submit("--requeues=0")
    before = wait_until(lambda: len(pods := cluster.pods("evicted")) == 2 and pods)
    laptop.wait_for_the_second_step()
    cluster.evict(before[1])
    assert laptop.release_once_signalled() == "SAVING (rank 1 was told to leave)"
    output = laptop.nemo_rl("logs", laptop.run, "--follow").stdout

    status, after = laptop.status(), cluster.pods("evicted")
    assert status["jobs"] == {"evicted": "COMPLETED"}, output
    assert (status["phase"], status["step"], status["first_error"]) == ("finished", 3, None)
    assert status["checkpoint"] == "/data/results/evicted/step_3" and "nemo-rl-status" not in output
    assert [row["step"] for row in read_metrics(laptop.logs)] == [1, 2, 3] and "step_2" in output
    assert after[0]["metadata"]["uid"] == before[0]["metadata"]["uid"], "rank 0 keeps its place"
    assert not cluster.job("evicted")["status"].get("failed")
    assert json.loads((cluster.volume / "seen.json").read_text()) == [ODD, JUDGE_KEY[::-1]]

    secret = json.loads(cluster.run("kubectl", "get", "secret", "evicted-token", "--output=json").stdout)
    token = base64.b64decode(secret["data"]["RAY_AUTH_TOKEN"])
    objects = cluster.run("kubectl", "get", "jobs,pods,services,configmaps,events", "--output=json").stdout
    parts = [item for item in json.loads(objects)["items"] if item["metadata"]["name"].startswith("evicted-snapshot")]
    packed = b"".join(base64.b64decode(data) for part in parts for data in part["binaryData"].values())
    with tarfile.open(fileobj=BytesIO(packed)) as archive:
        texts = [archive.extractfile(member).read() for member in archive if member.isfile()]
    files = [*tmp_path.rglob("*"), *cluster.volume.rglob("*"), *cluster.folder.glob("pods/*/log")]
    texts += [file.read_bytes() for file in files if file.is_file()]
    texts += [text.encode() for text in (objects, output, said.stdout, said.stderr, json.dumps(secret["metadata"]))]
    assert len(token) == 64 and not any(token in text or JUDGE_KEY.encode() in text for text in texts)


@pytest.mark.nightly
def test_a_cancelled_run_saves_and_is_continued_by_submitting_it_again(cluster, tmp_path):
    laptop, one_node = Laptop(cluster, tmp_path, "continued"), ["cluster.num_nodes=1", "cluster.cpu_ranks=1"]
    (laptop.logs / "hold").touch()
    laptop.submit(*one_node)
    again = laptop.submit("--name=another", check=False)
    assert again.returncode == 2 and "The Job continued writes to /data/logs/continued" in again.stderr
    laptop.wait_for_the_second_step()
    laptop.nemo_rl("cancel", laptop.run)
    laptop.release_once_signalled()
    wait_until(lambda: not cluster.job("continued"))
    status = laptop.status()
    assert (status["jobs"], status["phase"], status["step"]) == ({"continued": "CANCELLED"}, "paused", 2)
    assert "Saved step 2" in laptop.nemo_rl("logs", laptop.run).stdout

    laptop.submit(*one_node)
    assert cluster.wait("continued") == "Complete" and series(read_metrics(laptop.logs), "step") == [1, 2, 3]
    assert "Resumed from /data/results/continued/step_2" in laptop.nemo_rl("logs", laptop.run).stdout


@pytest.mark.nightly
def test_prepare_runs_in_a_pod_and_fails_on_what_the_volume_lacks(cluster, tmp_path):
    laptop, command = Laptop(cluster, tmp_path, "prepared"), ["prepare", "--config=my.yaml", "--site=site.yaml"]
    command.append(literal("env.letters.options.note", ODD))
    assert "All of it loads" in laptop.nemo_rl(*command).stdout
    absent = ["data.train.dataset_name=ResponseDataset", "data.train.data_path=/data/absent.jsonl"]
    result = laptop.nemo_rl(*command, *absent, check=False)
    assert result.returncode == 1 and "FAILED" in result.stderr and "/data/absent.jsonl" in result.stdout


@pytest.fixture
def send(cluster, tmp_path, monkeypatch):
    """Sends a command that is no training. The result asks for the job's state."""
    for name in ("PATH", *cluster.variables):
        monkeypatch.setenv(name, cluster.env[name])

    def send(name, *command, nodes=1, gpus=0, requeues=2, setup="", **settings):
        site = Site(**cluster.profile(**settings), setup_command=setup)
        launcher, folder = launcher_for(site), tmp_path / str(len(list(tmp_path.iterdir())))
        job = Job(
            name, shlex.join(command or ["true"]), nodes, gpus, 10, folder, tmp_path, (folder,), requeues=requeues
        )
        job = launcher.fitted(job, [])
        snapshot_package(folder) if command else folder.mkdir()
        submit(job, site)

        def state():
            return launcher.states(folder).get(job.name)

        state.cancel, state.described = lambda: launcher.cancel(folder), describe(job, site)
        return state

    return send


def left_of(cluster, name):
    kinds = "jobs,pods,services,networkpolicies,configmaps,secrets"
    return [line for line in cluster.run("kubectl", "get", kinds, "--output=name").stdout.split() if name in line]


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) >= len(part) and all(map(holds, whole, part))
    return str(whole) == str(part)


def test_the_server_takes_every_setting_as_the_dry_run_prints_it_and_cancelling_leaves_nothing(cluster, send):
    cluster.create(
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "high"}, "value": 1},
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "trainer"}},
    )
    volumes = [{"claim": CLAIM, "path": "/data"}, {"host_path": "/mnt/lustre", "path": "/lustre"}]
    state = send(
        "9 Lives: lr=1e-06," + "x" * 70,
        nodes=2,
        gpus=8,
        volumes=[*volumes, {"nfs": "filer:/models", "path": "/models", "read_only": True}],
        secrets=["keys"],
        image_pull_secrets=["registry"],
        service_account="trainer",
        run_as="10:20",
        rdma={"rdma/ib": 1},
        cpus=4,
        memory="8Gi",
        shared_memory="1Gi",
        grace_seconds=77,
        labels={"team": "y", "cost": "1e3"},
        annotations={"a/b": "0o7"},
        priority_class="high",
        tolerations=[{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
        node_selector={"kubernetes.io/hostname": "node-1"},
        queue="team-a",
    )
    printed = list(yaml.safe_load_all(state.described))
    name = printed[0]["metadata"]["name"]
    stored = json.loads(cluster.run("kubectl", "get", "-f-", "--output=json", input=state.described).stdout)["items"]
    assert [item["kind"] for item in stored] == ["Job", "Service", "NetworkPolicy", *["ConfigMap"] * 4, "Secret"]
    assert holds(stored, printed) and state().text == "PENDING (in the queue team-a)"

    cluster.run("kubectl", "patch", "job", name, '--patch={"spec": {"suspend": false}}')  # as Kueue would
    wait_until(lambda: "Insufficient nvidia.com/gpu" in state().text, seconds=120)
    assert state().stage == "pending" and state().text.startswith("PENDING (0 of 2 pods run; rank 0: Unschedulable")
    pod = cluster.pods(name)[1]["spec"]
    requests = {"cpu": "4", "memory": "8Gi", "nvidia.com/gpu": "8", "rdma/ib": "1"}
    assert pod["containers"][0]["resources"]["requests"] == requests and pod["terminationGracePeriodSeconds"] == 77
    with pytest.raises(UserError, match="has this name, and is PENDING"):
        send(name)

    state.cancel()
    wait_until(lambda: state().text == "CANCELLED", seconds=120)
    assert not left_of(cluster, name)
    cluster.run("kubectl", "create", "--validate=strict", "--dry-run=server", "-f-", input=state.described)


def test_status_says_why_a_job_is_pending(cluster, send):
    states = {
        'ImagePullBackOff: Back-off pulling image "typo:1"': send("image", image="typo:1"),
        'secret "absent" not found': send("secret", secrets=["absent"]),
        'persistentvolumeclaim "absent" not found': send("claim", volumes=[{"claim": "absent", "path": "/data"}]),
        f"service account {NAMESPACE}/absent": send("account", service_account="absent"),
    }
    for reason, state in states.items():
        wait_until(lambda reason=reason, state=state: reason in state().text, seconds=120)
        assert state().stage == "pending"
        state.cancel()


def test_a_mistake_is_not_retried_and_the_mended_job_takes_the_failed_ones_place(cluster, send):
    failed = send("mistake", "true", setup="echo no such module >&2; exit 3")
    assert cluster.wait("mistake") == "Failed" and len(cluster.pods("mistake")) == 1
    assert failed().stage == "failed" and failed().text.endswith("ended with status 3: no such module)")

    mended = send("mistake", "true", setup="touch running; until [[ -e go ]]; do sleep 0.1; done; exit 0")
    wait_until((cluster.volume / "running").exists)
    wait_until(lambda: mended().text.startswith("RUNNING on node-"), seconds=60)
    assert mended().stage == "running" and failed() is None
    (cluster.volume / "go").touch()
    assert cluster.wait("mistake") == "Complete" and mended().stage == "done"


@pytest.mark.nightly
def test_the_gang_starts_again_and_only_killed_pods_count(cluster, send):
    starts = cluster.volume / "starts"
    state = send("gang", "bash", "-c", "echo >>starts; exec sleep infinity", nodes=2, requeues=1)

    def running_pod(rank, start):
        wait_until(lambda: starts.exists() and len(starts.read_text()) == start)
        return [pod for pod in cluster.pods("gang") if pod["status"]["phase"] == "Running"][rank]

    def kill(pod):
        cluster.kubelet.containers[pod["metadata"]["name"]].signal(signal.SIGKILL)

    cluster.evict(running_pod(0, start=1))
    kill(running_pod(1, start=2))
    last = running_pod(0, start=3)
    assert cluster.job("gang")["status"]["failed"] == 1
    kill(last)
    assert cluster.wait("gang") == "Failed"
    assert re.fullmatch(r"FAILED \(rank 0 on node-. was killed, and --requeues is used up\)", state().text)


def test_a_submission_that_is_refused_leaves_nothing_and_spares_a_strangers_job(cluster, send):
    with pytest.raises(UserError, match=r"(?s)Invalid value: \"a b\".*refused the Job"):
        send("refused", labels={"team": "a b"})
    cluster.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "refused-snapshot-1"}})
    with pytest.raises(RunError, match="already exists"):
        send("refused")
    wait_until(lambda: left_of(cluster, "refused") == ["configmap/refused-snapshot-1"], seconds=120)

    cluster.run("kubectl", "create", "job", "theirs", "--image=absent")
    with pytest.raises(UserError, match="nemo-rl did not make"):
        send("theirs")
    with pytest.raises(UserError, match="one of: test-cluster"):
        send("elsewhere", context="absent")


def test_the_manuals_cron_job_is_accepted(cluster):
    (text,) = re.findall(r"(?s)```yaml\n(apiVersion.*?)```", (ROOT / "docs/suites.md").read_text())
    created = cluster.run("kubectl", "create", "--validate=strict", "--dry-run=server", "-f-", input=text)
    assert "cronjob.batch/nemo-rl-nightly created" in created.stdout


@pytest.mark.nightly
def test_a_suite_runs_from_a_machine_that_shares_the_volume(cluster, tmp_path):
    root = make_checkout(tmp_path / "checkout")
    shutil.copytree(ROOT / "nemo_rl", root / "nemo_rl", ignore=shutil.ignore_patterns("__pycache__"))
    chained = add_script(root, "good", overrides="steps=2", steps_per_run=2)
    chained.write_text(
        chained.read_text().replace("\ncheck_metrics", '\ntouch "$NEMO_RL_JOB_DIR/saved"\ncheck_metrics')
    )
    add_script(root, "crashes", overrides="crash=1")
    head = commit(root, "Start")
    (tmp_path / "site.yaml").write_text(yaml.dump(cluster.profile(shared=True)))
    command = [*NEMO_RL, "suite", "run", "nightly", "--submit", "--wait", "--site=../site.yaml", f"note={ODD}"]
    refused = cluster.run(*command, cwd=root, check=False)
    assert refused.returncode == 2 and "results/suites is on no volume" in refused.stderr

    result = cluster.run(*command, f"--output={cluster.volume}/suites", cwd=root, check=False)
    crashed, good = (entry.run for entry in read_history(root / "results/history"))
    assert (result.returncode, good.status, good.commit) == (1, "passed", head), result.stdout + result.stderr
    assert crashed.status == "unfinished" and "out of memory" in crashed.error
    (arguments,) = cluster.volume.glob("suites/*/good/logs/arguments.json")
    assert json.loads(arguments.read_text())[-1] == f"note={ODD}"
    assert "crashes" in cluster.run(*NEMO_RL, "dashboard", "results/history", cwd=root).stdout
