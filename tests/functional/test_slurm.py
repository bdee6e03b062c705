"""Jobs on a real two-node Slurm. A whole run is dear, so each proves several things."""

import contextlib
import hashlib
import json
import os
import secrets
import shlex
import time
from pathlib import Path

import psutil
import pytest

from nemo_rl.launch.job import Job, submit
from nemo_rl.launch.site import Site
from nemo_rl.launch.sweep import literal
from tests.functional.test_resume import everything
from tests.functional.test_vllm import VLLM
from tests.support.processes import has_logged, wait_until, writers_of
from tests.support.recipes import ROOT, SHORT, TINY, megatron, on_checkpoint, read_metrics, series
from tests.support.slurm import ENDED, NEMO_RL, SLURM, on_separate_networks, slurm  # noqa: F401

pytestmark = SLURM
STEPS = 6
ODD = "a b'c\"$HOME`id`${x};%j,é*"
RECIPE = f"""\
defaults: {TINY}
grpo: {{val_period: 3, max_val_samples: 8}}
policy: {{megatron_cfg: {{expert_model_parallel_size: 2, env_vars: {{OMP_NUM_THREADS: "1"}}}}}}
env: {{letters: {{reward: "rewards/mine.py:reward", timeout_s: 3000}}}}
checkpointing: {{enabled: true, save_period: {STEPS}}}
logger: {{monitor_gpus: false}}
cluster: {{num_nodes: 2, cpu_ranks: 2}}
"""
REWARD = """\
import hashlib, json, os, time
from pathlib import Path

from nemo_rl.environments.toy import exact_answer


def reward(attempt, run, hold_after):
    '''Waits, in the step after `hold_after`, until the test lets it go on.'''
    run, token = Path(run), hashlib.sha256(os.environ["HF_TOKEN"].encode()).hexdigest()
    if json.loads((run / "status.json").read_text())["step"] == hold_after:
        (run / "held").write_text(token)
        while not (run / "go").exists():
            time.sleep(0.2)
    return exact_answer(attempt)
"""


@pytest.fixture
def cluster(slurm):  # noqa: F811
    yield slurm
    slurm.clear()


def while_running(cluster, job, condition):
    def is_met():
        assert cluster.field(job, "State") not in ENDED, Path(cluster.field(job, "StdOut")).read_text()
        return condition()

    return wait_until(is_met, seconds=1800)


def nothing_is_left(cluster, job):
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not cluster.processes(job), seconds=20)
    return [process.cmdline() for process in cluster.processes(job)] == []


def raylet(cluster, job, node):
    (found,) = (p for p in cluster.processes(job) if p.name() == "raylet" and p.environ()["SLURMD_NODENAME"] == node)
    return found


def node_of(cluster, job, log_name):
    (name,) = {process.environ()["SLURMD_NODENAME"] for process in writers_of(log_name, cluster.processes(job))}
    return name


def status_of(cluster, run):
    return json.loads(cluster.run(NEMO_RL, "status", run, "--json").stdout)


def submit_tiny(cluster, home, secret, hold_after, *arguments):
    """From a folder whose files change while the job waits. The result is the run's folder and its jobs."""
    (home / "rewards").mkdir(parents=True)
    (home / "rewards" / "mine.py").write_text(REWARD)
    (home / "my.yaml").write_text(RECIPE)
    run, name = home / ODD, f"run {ODD}"
    run.mkdir()  # or the $HOME in its name would be refused as a mistake
    overrides = [literal("logger.log_dir", ODD), literal("checkpointing.checkpoint_dir", f"{ODD}/saved"), *SHORT]
    overrides += [literal("env.letters.options.run", ODD), f"+env.letters.options.hold_after={hold_after}"]
    command = [NEMO_RL, "submit", "--config=my.yaml", "--time=60", "--sbatch=--hold", "--name", name, *overrides]
    cluster.run(*command, *arguments, cwd=home, env={"HF_TOKEN": secret})
    status = status_of(cluster, run)
    jobs = list(status["jobs"])
    assert status["phase"] == "not started" and cluster.field(jobs[0], "Name") == name
    (home / "nemo_rl").mkdir()
    for edited in ("rewards/mine.py", "my.yaml", "nemo_rl/__init__.py"):
        (home / edited).write_text("raise SystemExit('not the snapshot')")
    cluster.run("scontrol", "release", ",".join(jobs))
    return run, jobs


@pytest.fixture(scope="module")
def cancelled(slurm, tmp_path_factory):  # noqa: F811
    """A run that trains without a break, and is cancelled in the step after STEPS."""
    home, secret = tmp_path_factory.mktemp("home") / "100% mine", secrets.token_hex(16)
    run, (job,) = submit_tiny(slurm, home, secret, STEPS, "grpo.max_num_steps=999")
    try:
        while_running(slurm, job, lambda: (run / "held").exists() and (run / "saved" / f"step_{STEPS}").exists())
        ray = raylet(slurm, job, "n1")
        seen = {
            "status": status_of(slurm, run),
            "ranks": [node_of(slurm, job, f"policy-rank-{rank}.log") for rank in (0, 1)],
            "secrets": [secret, ray.environ()["RAY_AUTH_TOKEN"]],
            "command lines": str([process.cmdline() for process in slurm.processes(job)]),
            "ray's folder": Path(next(word for word in ray.cmdline() if word.startswith("--temp_dir=")).split("=")[1]),
        }
    finally:
        slurm.run("scancel", job)
    slurm.wait(job)
    return run, job, seen


def test_submit_trains_its_snapshot_on_both_nodes_and_status_follows_it(cancelled):
    run, job, seen = cancelled
    metrics, status = read_metrics(run), seen["status"]
    assert seen["ranks"] == ["n1", "n2"] and series(metrics, "step") == list(range(1, STEPS + 1))
    assert min(series(metrics, "train/grad_norm")) > 0 and max(series(metrics, "train/token_mult_prob_error")) < 1.001
    assert status["jobs"][job].startswith("RUNNING on n[1-2]") and status["first_error"] is None
    assert (status["phase"], status["step"]) == ("reward_calculation", STEPS)
    assert status["checkpoint"] == str(run / "saved" / f"step_{STEPS}")


def test_secrets_reach_the_job_and_no_file(cancelled):
    run, _, seen = cancelled
    assert (run / "held").read_text() == hashlib.sha256(seen["secrets"][0].encode()).hexdigest()
    written = b"".join(path.read_bytes() for path in run.parent.rglob("*") if path.is_file())
    assert b"Preflight passed on 2" in written
    assert not any(secret.encode() in written or secret in seen["command lines"] for secret in seen["secrets"])


def test_scancel_leaves_nothing_behind(cluster, cancelled):
    run, job, seen = cancelled
    state, status = cluster.wait(job)
    assert state == "CANCELLED" and status != 0
    assert nothing_is_left(cluster, job) and not seen["ray's folder"].exists()
    assert status_of(cluster, run)["phase"] == "killed during reward_calculation"


@pytest.mark.nightly
def test_a_job_at_its_time_limit_saves_and_the_next_finishes_as_if_unbroken(cluster, cancelled, tmp_path):
    (site := tmp_path / "site.yaml").write_text("env: {TIME_LIMIT_POLL: 1}")
    arguments = [f"grpo.max_num_steps={STEPS}", "--runs=3", f"--site={site}"]
    run, jobs = submit_tiny(cluster, tmp_path / "home", secrets.token_hex(16), 1, *arguments)
    while_running(cluster, jobs[0], (run / "held").exists)
    logs = Path(status_of(cluster, run)["job_logs"]) / f"{jobs[0]}-logs"
    # With a step of 40 s, 70 s are too few for another, but would do if only the steps before it were measured.
    time.sleep(40)
    end = int(time.time()) + 70
    cluster.run("scontrol", "update", f"JobId={jobs[0]}", time.strftime("EndTime=%FT%T", time.localtime(end)))
    wait_until(lambda: int((logs / "end_time").read_text()) <= end)
    (run / "go").touch()

    assert cluster.wait(jobs[0]) == ("COMPLETED", 0)
    output = (logs / "ray-driver.log").read_text()
    assert "time limit is near" in output and "Saved step 2" in output and "Saved step 6" not in output
    assert cluster.wait(jobs[1]) == ("COMPLETED", 0) and cluster.wait(jobs[2])[0] == "CANCELLED"
    assert everything(run) == everything(cancelled[0])
    assert status_of(cluster, run)["phase"] == "finished" and nothing_is_left(cluster, None)


@pytest.mark.nightly
def test_sbatch_of_a_suite_script_passes_its_checks(cluster, tmp_path):
    script = ROOT / "tests" / "test_suites" / "llm" / "grpo-glm5.2-tiny-2n0g-megatron-short.sh"
    env = {"EXP_DIR": str(tmp_path), "UV_NO_SYNC": "1"}
    job = cluster.sbatch("--time=60", script, env=env, cwd=tmp_path)
    assert cluster.wait(job) == ("COMPLETED", 0), (tmp_path / f"slurm-{job}.out").read_text()
    output = (tmp_path / f"{job}-logs" / "ray-driver.log").read_text()
    assert "Preflight passed on 2" in output and "Metric Checks" in output and "FAIL" not in output


@pytest.mark.nightly
def test_vllm_on_a_node_with_another_address_trains_until_that_nodes_ray_dies(checkpoints, tmp_path):
    overrides = [*SHORT, *VLLM, *on_checkpoint(checkpoints["vllm-dense"]), "grpo.max_num_steps=9999"]
    overrides += ["cluster.num_nodes=2", "policy.generation.colocated={enabled:false,resources:{num_nodes:1}}"]
    overrides += megatron(env_vars="{OMP_NUM_THREADS:'1'}")
    run = tmp_path / "run"
    with on_separate_networks() as cluster:
        cluster.run(NEMO_RL, "submit", "--config", TINY, "--time=60", "logger.log_dir=run", *overrides, cwd=tmp_path)
        (job,) = status_of(cluster, run)["jobs"]
        while_running(cluster, job, lambda: has_logged(run)() and len(read_metrics(run)) >= 3)
        assert [node_of(cluster, job, log) for log in ("policy-rank-0.log", "engine-0.log")] == ["n1", "n2"]
        connections = cluster.run("ss", "-Htnp", "dst", "10.77.0.2").stdout
        assert any(f"pid={own.pid}," in connections for own in writers_of("policy-rank-0.log", cluster.processes(job)))
        raylet(cluster, job, "n2").kill()
        assert cluster.wait(job) == ("FAILED", 1) and nothing_is_left(cluster, job)
        assert "n2 failed: Ray's raylet died" in status_of(cluster, run)["first_error"]
    metrics = read_metrics(run)
    assert min(series(metrics, "train/grad_norm")) > 0 and max(series(metrics, "train/refit_probe_error")) < 1e-3
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.001


def test_an_idle_cluster_takes_commands_names_a_bad_node_and_is_requeued_when_one_is_lost(cluster, tmp_path):
    (tmp_path / "picky.py").write_text("import os\nos.environ['INSTALLED']\nreward = lambda attempt: 1\n")
    env = {"SETUP_COMMAND": "[[ $SLURMD_NODENAME == n2 ]] || export INSTALLED=1", "MAX_REQUEUES": "1"}
    sbatch = ["prlimit", "--nofile=256:", "--memlock=0:", "sbatch", "--parsable", "--nodes=2", ROOT / "ray.sub"]
    job = cluster.run(*sbatch, env=env, cwd=tmp_path).stdout.strip()
    attach = tmp_path / f"{job}-attach.sh"
    while_running(cluster, job, attach.exists)
    driver = psutil.Process(int((tmp_path / f"{job}-logs" / "driver.pid").read_text()))
    assert all(soft == hard != 0 for soft, hard in map(driver.rlimit, (psutil.RLIMIT_NOFILE, psutil.RLIMIT_MEMLOCK)))
    output = (tmp_path / f"slurm-{job}.out").read_text()
    assert "the job has 100 of a node's 1000 MiB" in output and "may lock" not in output

    train = [
        "nemo-rl",
        "train",
        "--config",
        TINY,
        "cluster={num_nodes:2,cpu_ranks:2}",
        "env.letters.reward=picky.reward",
    ]
    result = cluster.run(attach, env={"COMMAND": shlex.join(train)}, check=False)
    assert result.returncode == 1 and "Preflight failed on 1 of 2" in result.stderr, result.stderr
    assert "n2: the function picky.reward cannot be imported: KeyError" in result.stderr
    assert "--exclude=n2" in result.stderr and not list(tmp_path.rglob("policy-rank-*"))
    stranger = cluster.run(attach, env={"COMMAND": "RAY_AUTH_TOKEN=wrong ray status"}, check=False)
    assert stranger.returncode and "uthenticat" in stranger.stderr, stranger.stderr

    raylet(cluster, job, "n2").kill()
    wait_until(lambda: cluster.field(job, "State") == "PENDING")
    assert cluster.field(job, "RestartCnt") == "1" and nothing_is_left(cluster, job) and not attach.exists()
    assert "Lost n2." in (tmp_path / f"slurm-{job}.out").read_text()


def chain(cluster, monkeypatch, folder, command, runs, site):
    monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
    return submit(Job(folder.name, command, 2, 0, 30, folder, folder, (ROOT,), runs), site)


def test_a_commands_status_is_the_jobs_and_a_chain_without_progress_ends(cluster, monkeypatch, tmp_path):
    command = "setsid sleep 9999 & echo no luck; exit 7"
    first, *rest = chain(cluster, monkeypatch, tmp_path, command, 3, Site())
    assert cluster.wait(first) == ("FAILED", 7) and nothing_is_left(cluster, first)
    assert [cluster.wait(job)[0] for job in rest] == ["CANCELLED"] * 2
    assert "| no luck" in (tmp_path / f"{first}-logs" / "error").read_text()


def test_a_node_that_goes_down_requeues_the_job(cluster, monkeypatch, tmp_path):
    (job,) = chain(cluster, monkeypatch, tmp_path, "true", 1, Site(setup_command="touch set-up; sleep 9999"))
    while_running(cluster, job, (tmp_path / "set-up").exists)
    cluster.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    wait_until(lambda: cluster.field(job, "State") == "PENDING")
    cluster.run("scontrol", "update", "NodeName=n2", "State=RESUME")
    cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    while_running(cluster, job, (tmp_path / f"{job}-1-logs").exists)
    assert cluster.field(job, "RestartCnt") == "1"


def test_nodes_that_never_join_are_named(cluster, monkeypatch, tmp_path):
    site = Site(setup_command="sleep 9999", env={"START_TIMEOUT": "1"})
    (job,) = chain(cluster, monkeypatch, tmp_path, "true", 1, site)
    assert cluster.wait(job) == ("FAILED", 1) and nothing_is_left(cluster, job)
    assert "n1 n2 did not join within START_TIMEOUT = 1 s" in (tmp_path / f"slurm-{job}.out").read_text()


def test_the_job_after_one_that_was_killed_without_progress_does_not_start_ray(cluster, monkeypatch, tmp_path):
    first, second, third = chain(
        cluster, monkeypatch, tmp_path, "true", 3, Site(setup_command="touch set-up; sleep 9999")
    )
    while_running(cluster, first, (tmp_path / "set-up").exists)
    cluster.run("scancel", first)
    assert cluster.wait(second) == ("FAILED", 1) and cluster.wait(third)[0] == "CANCELLED"
    assert f"Job {first} saved no new checkpoint" in (tmp_path / f"slurm-{second}.out").read_text()


@pytest.mark.parametrize(
    ("env", "status", "expected"),
    [
        ({"GPUS_PER_NODE": "64"}, 2, "GPUs, and the job wants 64 a node"),
        ({"NEMO_RL_PYTHON": "/no/python"}, 1, "could not start: /no/python"),
        ({"SETUP_COMMAND": "echo no module; false"}, 1, "could not start: no module"),
        ({"GPUS_PER_NODE": "eight"}, 2, "GPUS_PER_NODE=eight is not a whole number"),
        ({"SANDBOX_COMMAND": "serve"}, 2, "SANDBOX_COMMAND is not supported"),
    ],
)
def test_a_job_that_cannot_start_says_why(cluster, tmp_path, env, status, expected):
    job = cluster.sbatch("--nodes=2", ROOT / "ray.sub", env=env | {"COMMAND": "true"}, cwd=tmp_path)
    assert cluster.wait(job) == ("FAILED", status) and expected in (tmp_path / f"slurm-{job}.out").read_text()


def test_a_container_is_writable_has_no_name_and_can_be_attached_to(cluster, tmp_path):
    """pyxis and enroot cannot run here, so scripts that note their arguments stand in, and one for Ray's node."""
    scripts = {
        "srun": """printf '%s\\n' "$@" >>arguments
            for word; do [[ $word == --*container* ]] || kept+=("$word"); done
            exec "$(PATH=${PATH#*:} which srun)" "${kept[@]}" """,
        "enroot": 'echo "$1 $2" >entered; exec "${@:3}"',
        "python3": '[[ $2 == -c ]] || { echo $$ >"$NEMO_RL_JOB_DIR/driver.pid"; exec sleep 9999; }',
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    env = {"CONTAINER": "/images/a b.sqsh", "MOUNTS": "/x y:/data", "NEMO_RL_PYTHON": "", "NEMO_RL_HOME": "/home/me"}
    job = cluster.sbatch(ROOT / "ray.sub", env=env | path, cwd=tmp_path)
    while_running(cluster, job, (attach := tmp_path / f"{job}-attach.sh").exists)
    assert cluster.run(attach, env=path | {"COMMAND": "echo ~"}, cwd=tmp_path).stdout == "/home/me\n"
    assert (tmp_path / "entered").read_text() == "exec " + (tmp_path / f"{job}-logs" / "driver.pid").read_text()
    options = (tmp_path / "arguments").read_text().splitlines()
    assert {option for option in options if option.startswith("--container")} == {
        "--container-image=/images/a b.sqsh",
        f"--container-mounts={tmp_path}:{tmp_path},/x y:/data",
        f"--container-workdir={tmp_path}",
        "--container-writable",
    }


@pytest.mark.parametrize(
    ("site", "megabytes"),
    [
        (Site(), 1000),
        (Site(sbatch=("--mem=600",)), 600),
        (Site(sbatch=("--mem-per-cpu=350",)), 700),
        (Site(env={"SBATCH_MEM_PER_CPU": "400"}), 800),
    ],
)
def test_a_job_has_all_of_a_nodes_memory_unless_the_site_says(cluster, monkeypatch, tmp_path, site, megabytes):
    site = site.model_copy(update={"setup_command": "scontrol show node n1 >node; false"})
    (job,) = chain(cluster, monkeypatch, tmp_path, "true", 1, site)
    cluster.wait(job)
    assert f"AllocMem={megabytes} " in (tmp_path / "node").read_text()
    assert "--mem=0" not in (tmp_path / f"slurm-{job}.out").read_text()


def test_a_gpu_job_that_may_lock_little_memory_is_warned_once(cluster, tmp_path):
    env = {"COMMAND": "true", "GPUS_PER_NODE": "8", "SETUP_COMMAND": "ulimit -l 64", "NEMO_RL_PYTHON": "false"}
    job = cluster.sbatch("--nodes=2", ROOT / "ray.sub", env=env, cwd=tmp_path)
    cluster.wait(job)
    assert (tmp_path / f"slurm-{job}.out").read_text().count("may lock only 64 KiB") == 1


@pytest.mark.nightly
def test_logs_shows_a_chains_output_and_cancel_ends_it(cluster, monkeypatch, tmp_path):
    jobs = chain(cluster, monkeypatch, tmp_path, "echo step 1; sleep 9999", 2, Site())
    (tmp_path / "submission.json").write_text(json.dumps({"format_version": 1, "folder": str(tmp_path)}))
    while_running(cluster, jobs[0], lambda: cluster.run(NEMO_RL, "logs", tmp_path, check=False).stdout == "step 1\n")
    assert f"cancelled {jobs[0]}" in cluster.run(NEMO_RL, "cancel", tmp_path).stdout.replace(f"{jobs[1]}, ", "")
    assert cluster.run(NEMO_RL, "logs", tmp_path, "--follow").stdout == "step 1\n"
    assert [cluster.wait(job)[0] for job in jobs] == ["CANCELLED"] * 2


def test_slurms_refusal_reaches_the_user(cluster, tmp_path):
    result = cluster.run(NEMO_RL, "submit", "--config", TINY, "--time=5", "--partition=none", cwd=tmp_path, check=False)
    assert result.returncode == 2 and "nvalid partition" in result.stderr and "Traceback" not in result.stderr
