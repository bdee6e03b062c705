"""What needs no cluster: the profile, names, paths, quoting, and a pod's first process."""

import os
import random
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
import yaml

from nemo_rl.errors import UserError
from nemo_rl.launch.job import Job, describe
from nemo_rl.launch.job_paths import JobPath
from nemo_rl.launch.kubernetes.files import snapshot_parts
from nemo_rl.launch.kubernetes.manifests import RANK, object_name
from nemo_rl.launch.kubernetes.pod import REPORT, without_reports
from nemo_rl.launch.kubernetes.states import state_of
from nemo_rl.launch.launcher import launcher_for
from nemo_rl.launch.site import Site, load_site
from nemo_rl.launch.snapshot import snapshot_package
from tests.support.kubernetes.containers import expanded
from tests.support.processes import wait_until
from tests.support.recipes import ROOT, tiny

VOLUMES = [{"claim": "a", "path": "/data"}, {"nfs": "filer:/a", "path": "/data/models", "read_only": True}]


def site(**settings):
    return Site(kubernetes={"image": "a:1", "volumes": VOLUMES} | settings)


def fitted(here, *paths, profile=None, command="true"):
    job = Job("a", command, 1, 0, 10, here / "snapshot", here, (here / "snapshot",))
    return launcher_for(profile or site()).fitted(job, paths)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("volumes: []", "need a writable volume"),
        ("volumes: [{path: /a}]", "one of claim, host_path and nfs"),
        ("volumes: [{claim: a, path: data}]", "absolute path"),
        ("volumes: [{claim: a, path: /a/$USER}]", r"\$USER is not replaced"),
        ("volumes: [{claim: a, path: /a}, {claim: b, path: /a/}]", "one path"),
        ("volumes: [{claim: a, path: /a}]\n  workdir: /ab", "on no writable volume"),
        ("volumes: [{claim: a, path: /a}]\n  memory: 512", r"site.yaml:4: kubernetes.memory\n.*such as 512Gi"),
        ("volumes: [{claim: a, path: /a}]\n  secrets: [HF_TOKEN=x]", "name of a Kubernetes object"),
        ("volumes: [{claim: a, path: /a}]\n  toleration: []", "Did you mean tolerations"),
        ("volumes: [{claim: a, path: /a}]\n  tolerations: [{efect: a}]", "'effect'"),
    ],
)
def test_a_wrong_profile_is_refused(tmp_path, lines, expected):
    (tmp_path / "site.yaml").write_text(f"kubernetes:\n  image: a\n  {lines}")
    with pytest.raises(UserError, match=expected):
        load_site(tmp_path / "site.yaml")


def test_the_manuals_profile_loads(tmp_path):
    blocks = re.findall(r"(?s)```yaml\n(time:.*?)```", (ROOT / "docs/kubernetes.md").read_text())
    assert blocks
    for block in blocks:
        (tmp_path / "site.yaml").write_text(block)
        assert load_site(tmp_path / "site.yaml").launcher == "kubernetes"


def test_any_name_becomes_a_host_name_of_its_own():
    draw = random.Random(0)
    names = {"".join(draw.choices("aZ9-._ é=", k=draw.choice([1, 2, 5, 52, 53, 200]))) for _ in range(500)}
    made = set(map(object_name, names))
    assert len(made) == len(names) and object_name("my-run") == "my-run"
    assert all(re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name) and len(f"{name}-9999-abcde") <= 63 for name in made)


def test_the_stand_in_expands_variables_as_kubernetes_documents():
    assert expanded("$(A) $$(A) $$$(A) $(B) $A $$ $(A", {"A": "1"}) == "1 $(A) $1 $(B) $A $ $(A"


def test_any_override_comes_through_yaml_kubernetes_and_the_shell(tmp_path):
    draw = random.Random(0)
    pieces = ["$", "$(", "$(NEMO_RL_RANK)", ")", "'", '"', " ", "\\", "\n", "`", "é", "a", ": ", "#", "\t"]
    words = ["".join(draw.choices(pieces, k=6)) for _ in range(200)]
    text = describe(fitted(tmp_path, command=shlex.join(words)), site())
    script = next(yaml.safe_load_all(text))["spec"]["template"]["spec"]["containers"][0]["command"][-1]
    received = shlex.split(expanded(script, {"NEMO_RL_RANK": "0"}))
    assert received[-len(words) :] == words
    with pytest.raises(UserError, match="not UTF-8"):
        describe(fitted(tmp_path, command="caf\udce9"), site())


@pytest.mark.parametrize(
    ("name", "is_written", "expected"),
    [
        ("/scratch/logs", True, "would vanish with the pod"),
        ("../logs", True, "/logs is on no volume"),
        ("models/mine", True, "/data/models is read-only"),
        ("~/logs", True, "another home"),
        ("folder", False, "Only this machine has folder"),
        ("large.csv", False, "Only this machine has large.csv"),
        ("leaks.txt", False, "holds the value of HF_TOKEN"),
    ],
)
def test_a_path_that_the_pods_lack_is_refused(tmp_path, monkeypatch, name, is_written, expected):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    (tmp_path / "folder").mkdir()
    (tmp_path / "large.csv").write_bytes(bytes(1_000_001))
    (tmp_path / "leaks.txt").write_text("hf_0123456789")
    with pytest.raises(UserError, match=expected):
        fitted(tmp_path, JobPath("key", name, is_written))


def test_only_files_that_the_pods_would_lack_are_sent():
    names = ["examples/models/glm5.2-tiny", "/data/models/a", "pyproject.toml"]
    job = fitted(ROOT, *(JobPath("key", name) for name in names), JobPath("HF_HOME", str(ROOT)))
    assert job.inputs == {job.workdir / "pyproject.toml": ROOT / "pyproject.toml"} and str(job.workdir) == "/data"


def test_on_a_shared_volume_a_link_must_stay_on_it(tmp_path):
    (volume := tmp_path / "volume").mkdir()
    (volume / "logs").symlink_to(tmp_path)
    profile = site(shared=True, volumes=[{"claim": "a", "path": str(volume)}])
    assert fitted(volume, JobPath("key", "other", True), profile=profile).workdir == volume
    with pytest.raises(UserError, match=f"{tmp_path} is on no volume"):
        fitted(volume, JobPath("key", "logs", True), profile=profile)


def test_the_package_leaves_room_for_a_users_code_and_too_much_is_refused(tmp_path):
    snapshot_package(tmp_path)
    assert sum(map(len, snapshot_parts(tmp_path))) < 2_000_000
    (tmp_path / "noise.py").write_bytes(random.Random(0).randbytes(4_000_000))
    with pytest.raises(UserError, match="4 MB can be sent"):
        snapshot_parts(tmp_path)


def test_a_variable_that_only_this_shell_has_is_refused(monkeypatch):
    monkeypatch.setenv("RUN_FOLDER", "mine")
    config = tiny("logger.log_dir=${oc.env:RUN_FOLDER,other}")
    with pytest.raises(UserError, match="The recipe reads RUN_FOLDER"):
        launcher_for(site()).check(config)
    launcher_for(site().model_copy(update={"env": {"RUN_FOLDER": "mine"}})).check(config)


def supervisor(folder, script, rank=0):
    options = [f"--logs={folder}", "--job=a", "--requeues=1", f"--report={folder}", "--", "bash", "-c", script]
    command = [sys.executable, "-m", "nemo_rl.launch.kubernetes.pod", *options]
    env = os.environ | {"NEMO_RL_RANK": str(rank), "PYTHONPATH": str(ROOT)}
    return subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("ends", "attempts", "status"),
    [
        ("143 75 143 0", 4, 0),
        ("2 0", 1, 2),
        ("69 143 69 0", 3, 69),
        ("69 saved:69 saved:69 0", 4, 0),
    ],
)
def test_the_node_starts_again_unless_it_failed_or_keeps_losing_others(tmp_path, ends, attempts, status):
    script = f"""ends=({ends}) n=$(ls | wc -l); mkdir a-$n-logs; echo "fault $n" >a-$n-logs/error
        [[ ${{ends[n]}} != saved:* ]] || touch a-$n-logs/saved; exit ${{ends[n]#*:}}"""
    process = supervisor(tmp_path, script)
    output = process.communicate()[0]
    assert (process.returncode, len(list(tmp_path.iterdir()))) == (status, attempts)
    assert f"fault {attempts - 1}" in REPORT.findall(output)[-1]


def test_a_pod_that_is_told_to_leave_waits_for_its_node_and_does_not_count_as_failed(tmp_path):
    process = supervisor(tmp_path, "trap 'touch saved; exit 69' TERM; touch up; while :; do sleep 0.05; done", rank=1)
    wait_until((tmp_path / "up").exists, seconds=60)
    process.terminate()
    assert process.wait() == 143 and (tmp_path / "saved").exists()


def test_a_failed_job_is_described_by_the_start_of_its_error(tmp_path):
    script = r"mkdir a-logs; printf 'The reward raised.\n  More may have failed.\n' | tee a-logs/error; exit 1"
    log = supervisor(tmp_path, script).communicate()[0]
    container = {"name": "node", "state": {"terminated": {"exitCode": 1, "message": log}}}
    pod = {"metadata": {"annotations": {RANK: "0"}}, "spec": {"nodeName": "n"}}
    kubectl = SimpleNamespace(list_of=lambda *_: [pod | {"status": {"containerStatuses": [container]}}])
    failed = {"type": "Failed", "status": "True", "reason": "PodFailurePolicy"}
    state = state_of(kubectl, {"metadata": {"uid": "a"}, "status": {"conditions": [failed]}})
    assert state.text == "FAILED (rank 0 on n ended with status 1: The reward raised. More may have failed.)"
    assert without_reports(log).count("The reward raised") == 1
