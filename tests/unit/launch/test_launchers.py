"""What every launcher promises, and Modal's profile and refusals. Nothing here contacts a cluster."""

import json
import logging
import os
import random
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from nemo_rl.cli.submit import submit
from nemo_rl.config import load_config
from nemo_rl.errors import RunError, UserError
from nemo_rl.launch.job import describe
from nemo_rl.launch.kubernetes.launcher import KubernetesLauncher
from nemo_rl.launch.launcher import JobState, launcher_for
from nemo_rl.launch.modal.client import build_app
from nemo_rl.launch.modal.request import ModalRequest
from nemo_rl.launch.overview import overview
from nemo_rl.launch.site import load_site
from nemo_rl.launch.snapshot import snapshot_checkout
from nemo_rl.launch.sweep import literal
from nemo_rl.launch.training import plan_training
from nemo_rl.tracking.status import StatusFile
from tests.support.recipes import TINY
from tests.unit.launch.test_submit import home  # noqa: F401

PIECES = [*" '\"$`\\\n\t;&|*?#!%~={},é", "$HOME", "${HOME}", "$(id)", "$$", "$(NEMO_RL_RANK)", "--", "a"]
MODAL = "modal:\n  image: example.invalid/nemo-rl\n  gpu: H200\n  volumes: {/runs: runs}\n"
KUBERNETES = "kubernetes:\n  image: a\n  volumes: [{claim: a, path: /data}]\n"
CLUSTER = "cluster={num_nodes:2,gpus_per_node:8}"


def profile(text):
    Path("site.yaml").write_text(f"time: 5\n{text}")
    return Path("site.yaml")


def through_slurm(job, site):
    """As far as ray.sub, which gives COMMAND to `bash -c`."""
    Path("sbatch").write_text('#!/bin/bash\nbash -c "$COMMAND"; echo 1')
    job.folder.mkdir(parents=True, exist_ok=True)
    return ["bash", "-c", describe(job, site).partition("\n")[2]]


def through_modal(job, site):
    return json.loads(describe(job, site).partition("\n")[2])["arguments"]["command"]


@pytest.mark.parametrize(("section", "command"), [("", through_slurm), (MODAL, through_modal)], ids=["slurm", "modal"])
def test_overrides_and_variables_arrive_unchanged(home, section, command):  # noqa: F811
    for name in ("nemo-rl", "python3"):
        (home / name).write_text(f'#!/bin/bash\nprintf "%s\\0" "$ODD" "$@" >"{home}/arrived"')
        (home / name).chmod(0o755)
    rng, site = random.Random(0), load_site(profile(section.replace("/runs", str(home))))
    texts = ["".join(rng.choices(PIECES, k=rng.randrange(9))) for _ in range(200)]
    overrides = [literal(f"env.letters.options.text{index}", text) for index, text in enumerate(texts)]
    site = site.model_copy(update={"env": {"ODD": "".join(PIECES)}})
    job = plan_training(TINY, overrides, load_config(TINY), site, None, 1, 0).job
    subprocess.run(command(job, site), check=True, env={"PATH": os.environ["PATH"]})
    variable, *words = (home / "arrived").read_text().split("\0")[:-1]
    assert variable == "".join(PIECES) and words[-len(overrides) - 1 :] == ["--", *overrides]


def test_the_app_of_a_dry_run_builds_with_modal_and_nothing_is_written(home, caplog):  # noqa: F811
    with caplog.at_level(logging.INFO, "nemo_rl"):
        submit(TINY, [CLUSTER], site=profile(MODAL + "  secrets: [hf]\n  memory_gib: 2\n  cloud: null"), dry_run=True)
    request = ModalRequest(**json.loads(caplog.text.partition("Modal would get:")[2]))
    assert (request.options["gpu"], request.options["memory"], request.clustered["size"]) == ("H200:8", 2048, 2)
    assert "cloud" not in request.options
    assert build_app(request)[0].name == request.app
    assert {path.name for path in home.iterdir()} == {"sbatch", "site.yaml"}


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (MODAL + "account: a", {}, r"site.yaml:6: account\n.*`modal`.*would ignore"),
        (MODAL + "kubernetes: {image: a, volumes: [{claim: a, path: /a}]}", {}, r"site.yaml:2: modal\n.*would ignore"),
        (MODAL, {"partition": "gpu"}, r"--partition\n.*would ignore"),
        (MODAL + "  secret: [a]", {}, r"site.yaml:6: modal.secret\n.*Did you mean secrets"),
        (MODAL + "  gpu: H100", {}, r"site.yaml:6: modal.gpu\n.*already set"),
        (MODAL + "  secrets: ['HF_TOKEN=x']", {}, r"modal.secrets.0\n.*name of an object"),
        (MODAL + "  dockerfile: Dockerfile", {}, "either `image`"),
        (MODAL.replace("H200", "H200:8"), {}, "only the type"),
        (MODAL.replace("/runs", "runs"), {}, "absolute path"),
        (MODAL.replace("runs}", "runs, /runs/a: b}"), {}, "none inside another"),
        (MODAL.replace("H200", "H2000"), {}, r"modal.gpu\n.*H2000 is not a known type.*T4.*H200"),
        (MODAL + "image: a", {}, r"Indent it under `modal`\."),
        (MODAL + "  env: {A: b}", {}, "belongs at the top level"),
        (KUBERNETES + "  labels: a", {}, "should be a mapping"),
        ("modal:", {}, r"site.yaml:2: modal\n.*lacks the key `volumes`"),
    ],
)
def test_a_mistake_in_the_profile_is_named(home, text, options, expected):  # noqa: F811
    with pytest.raises(UserError, match=expected):
        load_site(profile(text), **options)


@pytest.mark.parametrize(
    ("overrides", "text", "expected"),
    [
        (["logger.log_dir=/elsewhere"], MODAL, "log_dir.*\n.*on no volume"),
        (["logger.log_dir=../up"], MODAL, "on no volume"),
        ([], MODAL + "env: {HF_HOME: /root/hf}", "HF_HOME.*\n.*on no volume"),
        ([CLUSTER], MODAL.replace("  gpu: H200\n", ""), "names no GPU"),
        (["cluster={num_nodes:2,cpu_ranks:2}"], MODAL, "no clusters without GPUs"),
        (["logger.wandb.name=${oc.env:HF_TOKEN}"], MODAL, "reads HF_TOKEN.*\n.*modal.secrets"),
        ([], MODAL + "setup_command: login a-planted-secret", "holds the value of HF_TOKEN"),
        (["logger.wandb.name=a-planted-secret"], MODAL, "holds the value of HF_TOKEN"),
    ],
)
def test_modal_refuses_what_it_would_lose_or_disclose(home, monkeypatch, overrides, text, expected):  # noqa: F811
    monkeypatch.setenv("HF_TOKEN", "a-planted-secret")
    with pytest.raises(UserError, match=expected) as caught:
        submit(TINY, overrides, site=profile(text), dry_run=True)
    assert "planted" not in str(caught.value)


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("section", ["", KUBERNETES, MODAL], ids=["slurm", "kubernetes", "modal"])
def test_a_secret_beside_a_reward_is_refused_before_anything_is_written(home, monkeypatch, section, dry_run):  # noqa: F811
    monkeypatch.setenv("LAB_API_KEY", "a-planted-secret")
    monkeypatch.setattr("nemo_rl.launch.training.Training.send", lambda *_: pytest.fail("it would be sent"))
    (home / "beside.py").write_text("def reward(attempt): return 1")
    (home / "scratch.py").write_text("\nKEY = 'a-planted-secret'")
    with pytest.raises(UserError, match=f"^{home}/scratch.py:2\n.*value of LAB_API_KEY"):
        submit(TINY, ["env.letters.reward=beside.py:reward"], site=profile(section), dry_run=dry_run)
    assert not (home / "code_snapshots").exists()


def test_a_secret_in_a_checkouts_new_file_is_not_copied(tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_API_KEY", "a-planted-secret")
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / "my keys").write_text("a-planted-secret")
    with pytest.raises(UserError, match="my keys:1"):
        snapshot_checkout(tmp_path, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize(
    ("section", "program", "script", "is_kept"),
    [
        ("", "sbatch", "exit 1", False),
        ("", "sbatch", "mkdir once && echo 1", True),
        (
            KUBERNETES,
            "kubectl",
            """[[ $1 == config ]] && echo '{"contexts":[{"name":"a"}],"current-context":"a"}'""",
            False,
        ),
    ],
)
def test_a_snapshot_stays_only_if_a_job_was_sent(home, section, program, script, is_kept):  # noqa: F811
    (home / program).write_text(f"#!/bin/bash\n{script}")
    (home / program).chmod(0o755)
    with pytest.raises((UserError, RunError), match=r"Slurm refused|Slurm took only 1|kubectl get failed"):
        submit(TINY, ["checkpointing.enabled=true"], site=profile(section), runs=2)
    assert (home / "code_snapshots").exists() == (home / "logs").exists() == is_kept


def test_one_secret_needs_no_list_and_a_missing_profile_is_named(home):  # noqa: F811
    assert load_site(profile(MODAL + "  secrets: keys")).modal.secrets == ("keys",)
    assert load_site(profile(KUBERNETES + "  secrets: keys")).kubernetes.secrets == ("keys",)
    with pytest.raises(UserError, match=r"No such file or directory.\n  Give --site"):
        load_site(Path("nope.yaml"))


def test_a_recipe_is_checked_against_the_profiles_gpu_and_not_this_machines_disk(home, caplog, monkeypatch):  # noqa: F811
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    monkeypatch.setattr("nemo_rl.cli.options.gpu_here", lambda: None)
    h200 = KUBERNETES + "  node_selector: {nvidia.com/gpu.product: NVIDIA-H200}"
    assert launcher_for(load_site(profile(h200))).gpu.name == "H200"
    for section, card in [(MODAL.replace("H200", "t4"), "the T4 has 15.0 GiB"), ("", "the assumed H100 has 79.0 GiB")]:
        caplog.clear()
        submit("grpo-glm5.2-8n8g-megatron-lora", ["checkpointing.enabled=true"], site=profile(section), dry_run=True)
        assert card in caplog.text and ("free there" in caplog.text) == (not section)


def test_modals_dry_run_says_what_to_upload(home, caplog):  # noqa: F811
    (home / "my rows.jsonl").write_text('{"input": "a", "output": "b"}')
    with caplog.at_level(logging.INFO, "nemo_rl"):
        submit(TINY, ["+data.train.data_path='my rows.jsonl'"], site=profile(MODAL), dry_run=True)
    assert "modal volume put runs 'my rows.jsonl' '/my rows.jsonl'" in caplog.text


def test_status_after_a_resubmission_keeps_only_the_earlier_jobs_progress(home, monkeypatch):  # noqa: F811
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    (home / "kubectl").write_text("""#!/bin/bash
        case $* in config*) echo '{"contexts":[{"name":"a"}],"current-context":"a"}';;
        *create*) cat >/dev/null; echo space uid;; *) echo '{"items":[]}';; esac""")
    (home / "kubectl").chmod(0o755)
    monkeypatch.setattr(KubernetesLauncher, "states", lambda *_: {"mine": JobState("running", "RUNNING")})
    (run := home / "run").mkdir()
    StatusFile(run, last_step=9).update(step=3, phase="failed", error="old")
    submit(TINY, ["logger.log_dir=run"], site=profile(KUBERNETES), name="mine")
    seen = overview(run)
    assert (seen.phase, seen.first_error, seen.step, seen.job_logs) == ("starting", None, 3, "/data/job_logs/mine-001")
    StatusFile(run, last_step=9).update(phase="failed", error="new")
    assert (overview(run).phase, overview(run).first_error) == ("failed", "new")
