"""Suite scripts under bash, `nemo-rl suite` and tools/launch, in a scratch checkout."""

import json
import os
import shutil
import sys
from xml.etree import ElementTree

import pytest

from nemo_rl.config import load_config
from nemo_rl.suites.scripts import read_script
from nemo_rl.tracking import history
from tests.support.history import read_history
from tests.support.recipes import TINY
from tests.support.slurm import slurm  # noqa: F401
from tests.unit.suites.checkouts import CHECK, add_script, call, commit, git, make_checkout

SUITE = [sys.executable, "-c", "from nemo_rl.cli.main import main; main()", "suite"]
ODD = "note='a b' $(touch x) `y`;*"
# In the manner of NeMo-RL's: nothing is quoted, and a run that stops short skips the checks.
USERS_SCRIPT = f"""\
#!/bin/bash
SCRIPT_DIR=$(cd "$(dirname "${{BASH_SOURCE[0]}}")" && pwd)
source $SCRIPT_DIR/common.env
# ===== BEGIN CONFIG =====
NUM_NODES=1
STEPS_PER_RUN=2
MAX_STEPS=4
NUM_RUNS=$(( (MAX_STEPS + STEPS_PER_RUN - 1) / STEPS_PER_RUN ))
NUM_MINUTES=100
# ===== END CONFIG =====
exit_if_max_steps_reached
cd $PROJECT_ROOT
uv run examples/run_grpo.py --config $CONFIG_PATH grpo.max_num_steps=$MAX_STEPS logger.log_dir=$LOG_DIR \\
    logger.wandb_enabled=True logger.wandb.project=mine logger.wandb.name=$EXP_NAME logger.monitor_gpus=True \\
    logger.tensorboard_enabled=True checkpointing.enabled=True checkpointing.checkpoint_dir=$CKPT_DIR \\
    $@ 2>&1 | tee $RUN_LOG
assert_not_grep "out of memory" $RUN_LOG
uv run tests/json_dump_tb_logs.py $LOG_DIR --output_path $JSON_METRICS
if [[ $(jq '.["train/loss"] | keys | map(tonumber) | max' $JSON_METRICS) -ge $MAX_STEPS ]]; then
    uv run tests/check_metrics.py $JSON_METRICS '{CHECK}'
    rm -rf $CKPT_DIR
fi
"""
# As the manual of the first release gave it, which stays supported.
CONFIG_BLOCK_SCRIPT = f"""\
#!/bin/bash
#SBATCH --nodes=1 --gpus-per-node=8 --time=240 --exclusive
SCRIPT=$0
[[ $0 != */slurm_script ]] || SCRIPT=$(squeue -hj "$SLURM_JOB_ID" -o %o) # sbatch runs a copy
source "$(dirname "${{SCRIPT%" $*"}}")/common.env" || exit

# ===== BEGIN CONFIG =====
NUM_NODES=1
GPUS_PER_NODE=8
STEPS_PER_RUN=2
MAX_STEPS=4
NUM_RUNS=$(((MAX_STEPS + STEPS_PER_RUN - 1) / STEPS_PER_RUN))
NUM_MINUTES=240
# ===== END CONFIG =====

exit_if_max_steps_reached
train "$@"
check_metrics '{CHECK}'
"""


@pytest.fixture
def root(tmp_path):
    return make_checkout(tmp_path / "checkout")


def given(folder, name="arguments"):
    return json.loads((folder / f"logs/{name}.json").read_text())


def with_jq(program):
    """Bash exports a function under such a name, and prefers it to a program."""
    return {"BASH_FUNC_jq%%": f"() {{ {program}; }}"}


@pytest.mark.slow
def test_a_nemo_rl_users_script_fails_short_passes_whole_and_is_not_run_again(root):
    script = add_script(root, "mine", text=USERS_SCRIPT)
    folder, highest = script.with_suffix(""), """sed -n '/train.loss/,/}/p' "$2" | grep -c '"[0-9]*":'"""
    jq = {} if shutil.which("jq") else with_jq(highest)
    assert call(root, "bash", script, TEST_DRYRUN="1")[0] == 0 and not folder.exists()
    assert call(root, "bash", script, "steps=2", **jq)[0] == 1
    config = load_config(TINY, given(folder)[2:-1])
    assert config.logger.wandb.name == "mine" and config.checkpointing.checkpoint_dir == str(folder / "ckpts")

    status, output = call(root, "bash", script, **with_jq("return 127"))
    assert status == 1 and "is jq installed?" in output
    status, output = call(root, "bash", script, **jq)
    assert status == 0 and f"PASS  {CHECK}" in output and "FAIL" not in output
    assert call(root, "bash", script, "crash=1", **jq)[0] == 0 and "crash=1" not in given(folder)


@pytest.mark.parametrize(
    ("options", "gpus"), [({"text": CONFIG_BLOCK_SCRIPT}, 8), ({"gpus": 2}, 2), ({}, 0)], ids=["block", "gpus", "cpus"]
)
def test_sbatchs_copy_of_a_script_runs_the_original_under_ray_sub(root, options, gpus):
    script = add_script(root, "mine", **options)
    copy = shutil.copy(script, root.parent / "slurm_script")
    (root / "ray.sub").write_text('echo "ray.sub has $GPUS_PER_NODE GPUs"; bash -c "$COMMAND"')
    job = {"SLURM_JOB_ID": "7", "BASH_FUNC_squeue%%": f"() {{ echo {script} a/b; }}"}
    status, output = call(root / "examples", "bash", copy, "a/b", **job)
    assert status == 0 and f"ray.sub has {gpus} GPUs" in output and f"PASS  {CHECK}" in output, output
    assert given(script.with_suffix(""))[-1] == "a/b" and read_script(script).gpus == gpus


def test_a_failed_check_keeps_the_checkpoints_and_fails_again_without_training(root):
    script = add_script(root, "flat")
    for arguments in (["slope=0.1"], []):
        status, output = call(root, "bash", script, *arguments)
        assert status == 1 and f"FAIL flat: {CHECK} failed (0.4)" in output
    assert "slope=0.1" in given(script.with_suffix("")) and (script.with_suffix("") / "ckpts").exists()
    commit(root, "Everything")
    assert "flat/" not in git(root, "ls-files")


def test_an_odd_folder_and_an_odd_override_reach_the_recipe_as_they_are(root):
    script, folder = add_script(root, "odd"), root / "a b,c='d' ${e}"
    call(root, "bash", script, "crash=1", ODD, EXP_DIR=str(folder))
    arguments = given(folder)
    assert load_config(TINY, arguments[2:-2]).logger.log_dir == str(folder / "logs") and arguments[-1] == ODD


def test_a_script_without_its_recipe_is_refused(root):
    status, output = call(root, "bash", add_script(root, "one"), EXP_NAME="other")
    assert status == 2 and "examples/configs/recipes/llm/other.yaml" in output


@pytest.mark.slow
def test_a_suite_runs_here_and_each_kind_of_end_reaches_the_history_and_junit(root):
    for name, overrides in {"flat": "slope=0", "nan": "nan=1", "crash": "crash=1", "short": "steps=3 seed=1"}.items():
        add_script(root, name, overrides)
    add_script(root, "chained", "steps=2", steps_per_run=2)
    head = commit(root, "Break <things> & more")
    status, output = call(root, *SUITE, "run", "nightly", "--night", "2031-02-03", ODD)
    assert status == 1 and "4 of 5 scripts" in output, output

    folder = root / "results/suites/nightly-2031-02-03-1"
    (folder / "flat/logs/metrics.jsonl").write_text("damaged\n")
    entries = {entry.run.recipe: entry for entry in read_history(root / "results/history")}
    runs = {name: entry.run for name, entry in entries.items()}
    assert {name: run.status for name, run in runs.items()} == {
        "chained": "passed",
        "flat": "failed",
        "nan": "failed",
        "crash": "unfinished",
        "short": "unfinished",
    }
    assert {(run.commit, run.subject, str(run.night)) for run in runs.values()} == {
        (head, "Break <things> & more", "2031-02-03")
    }
    assert runs["chained"].config_hash == runs["flat"].config_hash != runs["short"].config_hash
    assert entries["chained"].digest.series["train/reward"].values == pytest.approx([0.2, 0.4, 0.6, 0.8])
    assert given(folder / "chained")[-1] == ODD

    suite = ElementTree.parse(folder / "junit.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["5", "2", "2"]
    assert suite.find("*[@name='flat']/failure").get("message") == f"{CHECK} failed (0)."
    assert "<b>out of memory</b> & ]]>" in suite.find("*[@name='crash']/error").text

    (folder / "chained/revision.json").unlink()  # as in a folder of format 1
    status, output = call(root, *SUITE, "collect", folder)
    assert status == 1 and "metrics.jsonl:1" in output and "PASS chained" in output
    assert len(history.files(root / "results/history")) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("--nodes=1", "--nodes=2"), "This machine is one node"),
        (lambda text: text.replace("--nodes=1", "--nodes=1 --gpus-per-node=8"), "its budget is 3"),
        (lambda text: text.replace("\n", "\r\n"), "Windows line ends"),
    ],
    ids=["nodes", "budget", "crlf"],
)
def test_a_suite_that_cannot_run_starts_nothing(root, change, message):
    (root / "tests/test_suites/nightly.txt").write_text("# budget: 3\n")
    script = add_script(root, "one")
    script.write_text(change(script.read_text()))
    status, output = call(root, *SUITE, "run", "nightly")
    assert status == 2 and message in output and not (root / "results").exists()


def test_launch_prices_and_snapshots_and_writes_no_secret(root):
    scripts = [add_script(root, "mine", text=USERS_SCRIPT), add_script(root, "big", nodes=3, gpus=4)]
    commit(root, "Start")
    status, output = call(root, "tools/launch", *scripts, DRYRUN="1")
    assert status == 0 and output.endswith("[INFO]: Total GPU hours: 31\n")  # 26.7 and 5, each rounded down
    assert not (root / "code_snapshots").exists()

    variables = {"CONTAINER": "a.sqsh", "ACCOUNT": "team", "PARTITION": "batch", "MOUNTS": "/data:/data"}
    variables |= {"EXTRA_ENV": "A='1 2' HF_TOKEN=hush-hush", "IS_RELEASE": "1", "EXCLUDE_GRES": "1", "DRYRUN": "2"}
    assert call(root, "tools/launch", scripts[0], **variables)[0] == 0
    text = (root / "code_snapshots/mine/continue.sh").read_text()
    for part in ("--account=team", "--partition=batch", "--time=100", "seq 2", "A='1 2'", "a.sqsh", "nemo-rl-release"):
        assert part in text
    assert "hush-hush" not in text and "--gres" not in text
    assert (root / "code_snapshots/mine/tests/test_suites/llm/mine.sh").read_text() == USERS_SCRIPT


def test_a_script_whose_container_lacks_a_folder_starts_nothing(root):
    script, outside = add_script(root, "one"), root.parent / "outside"
    outside.mkdir()
    (root / "rows.jsonl").touch()
    (root / "examples/configs/recipes/llm/one.yaml").write_text(
        f"defaults: {TINY}\ndata: {{train: {{data_path: rows.jsonl}}}}\ncheckpointing: {{enabled: true}}"
    )
    commit(root, "Start")
    dumps = f"+grpo.rollout_dumps.write_dir={outside}/dumps"
    variables = {"CONTAINER": "a.sqsh", "EXTRA_SCRIPT_ARGS": dumps, "DRYRUN": "2"}
    status, output = call(root, "tools/launch", script, **variables)
    assert status == 2 and output.count("not mounted") == 1 and f"Add {outside}:{outside} to MOUNTS" in output

    (root.parent / "site.yaml").write_text("container: a.sqsh")
    (root.parent / "sbatch").touch(0o755)
    path = f"{root.parent}:{os.environ['PATH']}"
    status, output = call(root, *SUITE, "run", "nightly", "--slurm", "--site", "../site.yaml", dumps, PATH=path)
    assert status == 2 and f"Add {outside}:{outside} to `mounts`" in output
    assert not (root / "code_snapshots").exists() and not (root / "results").exists()
    assert call(root, "tools/launch", script, **variables, MOUNTS=f"{outside}:{outside}")[0] == 0


@pytest.fixture
def login_node(slurm):  # noqa: F811
    return {"SLURM_CONF": slurm.env["SLURM_CONF"]}


@pytest.mark.slurm
def test_a_suite_runs_on_slurm_from_its_snapshot_and_a_refused_script_costs_no_other(root, login_node):
    add_script(root, "needs-gpus", gpus=1)
    script = add_script(root, "good")
    head = commit(root, "Start")
    (root.parent / "site.yaml").write_text("sbatch: --hold")
    status, output = call(root, *SUITE, "run", "nightly", "--slurm", "--site", "../site.yaml", ODD, **login_node)
    assert status == 1 and "Slurm refused needs-gpus" in output
    (folder,) = (root / "results/suites").iterdir()
    status, output = call(root, *SUITE, "collect", folder, **login_node)
    assert status == 2 and "have not ended" in output

    script.write_text("exit 9")
    assert call(root, "scontrol", "release", (folder / "good/jobs").read_text().strip(), **login_node)[0] == 0
    status, output = call(root, *SUITE, "collect", folder, "--wait", **login_node)
    good, refused = (entry.run for entry in read_history(root / "results/history"))
    assert (status, good.status, good.commit, refused.status) == (1, "passed", head, "unfinished"), output
    assert "sbatch: error" in refused.error and given(folder / "good")[-1] == ODD


@pytest.mark.slurm
def test_launch_passes_on_its_extras_and_watches_the_job(root, login_node):
    script = add_script(root, "watched")
    commit(root, "Start")
    extras = {"EXTRA_ENV": "TEST_TOKEN=hush TEST_A='1 2'", "EXTRA_SCRIPT_ARGS": "'a b'", "WATCH": "1"}
    status, output = call(root, "tools/launch", script, **extras, **login_node)
    assert status == 0 and output.endswith("PASS watched\n"), output
    folder = root / "code_snapshots/watched/tests/test_suites/llm/watched"
    assert given(folder, "environment") == {"TEST_TOKEN": "hush", "TEST_A": "1 2"} and given(folder)[-1] == "a b"


@pytest.mark.slurm
def test_sbatch_finds_the_script_from_any_folder_and_returns_its_verdict(root, login_node):
    script = add_script(root, "flat")
    (root / "ray.sub").write_text('bash -c "$COMMAND"')  # the real one runs a shipped script in test_slurm.py
    status, output = call(root / "examples", "sbatch", "--wait", script, "slope=0", "a/b c", ODD, **login_node)
    assert status == 1 and given(script.with_suffix(""))[-2:] == ["a/b c", ODD], output
    assert "failed (0)" in json.loads((script.with_suffix("") / "result.json").read_text())["failure"]
