"""`nemo-rl submit` up to sbatch, for which a script that notes what it is given stands in."""

import json
import logging
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from nemo_rl.cli.options import planned_recipe
from nemo_rl.cli.submit import submit
from nemo_rl.config import load_config
from nemo_rl.errors import UserError
from nemo_rl.launch.sweep import expand, literal
from tests.support.recipes import TINY

ODD = ["a b'c\"$HOME`id`;%j,é*", "${oc.env:HOME}", "\\${x}\\", "1e-6", "null", "two\nlines\u2028", "-x", ""]
SBATCH = (
    '#!/bin/bash\nprintf "%s\\0" "$COMMAND" "$PYTHONPATH" "${GLOO_SOCKET_IFNAME:-}" "$@" >"sent-$$"; echo "$$;site"\n'
)
LR = "policy.megatron_cfg.optimizer.lr"


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "sbatch").write_text(SBATCH)
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(logging.getLogger("nemo_rl"), "propagate", True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    return tmp_path


def sent(home):
    """For each job: the recipe as it will load, its PYTHONPATH, and the rest."""
    jobs = []
    for file in home.glob("sent-*"):
        command, path, *rest = file.read_bytes().decode().split("\0")[:-1]
        _, _, _, recipe, _, *overrides = shlex.split(command)
        jobs.append((load_config(recipe, overrides), path, rest))
    return jobs


def test_the_job_loads_the_recipe_that_was_checked(home):
    texts = {f"text{index}": text for index, text in enumerate(ODD) if "${" not in text}
    recipe = {"defaults": TINY, "env": {"letters": {"options": {"texts": texts, "home": "${oc.env:HOME}"}}}}
    (home / "my.yaml").write_text(json.dumps(recipe))
    (home / "anything.py").write_text("def reward(attempt, **options): return 1")
    overrides = [literal(f"env.letters.options.typed{index}", text) for index, text in enumerate(ODD)]
    overrides += ["env.letters.reward=anything.reward", "cluster={num_nodes:4,cpu_ranks:4,segment_size:2}"]
    expected = load_config("my.yaml", overrides)
    submit("my.yaml", overrides, time="1:30:00", account=ODD[0], sbatch=[f"--comment={ODD[0]}"])
    (home / "my.yaml").unlink()
    ((config, _, options),) = sent(home)
    assert config == expected and [config.env["letters"].options[f"typed{n}"] for n in range(len(ODD))] == ODD
    assert {"--nodes=4", "--segment=2", "--time=90", f"--account={ODD[0]}", f"--comment={ODD[0]}"} < set(options)
    assert "--no-requeue" in options and not any("gres" in option for option in options[:-3])
    assert "${oc.env:HOME}" in next(home.glob("code_snapshots/*/recipe.yaml")).read_text()


def test_a_sweep_gives_each_run_its_own_folders_and_the_shells_variables(home):
    submit(TINY, [f"{LR}=1e-6,3e-6", "grpo.seed=1"], time="5", multirun=True)
    jobs = sorted(sent(home), key=lambda job: job[0].at(LR))
    assert [(config.at(LR), config.grpo.seed) for config, _, _ in jobs] == [(1e-6, 1), (3e-6, 1)]
    assert [config.checkpointing.checkpoint_dir for config, _, _ in jobs] == [
        f"results/grpo/lr={n}e-06" for n in (1, 3)
    ]
    assert jobs[0][0].logger.log_dir == f"logs/{TINY}/lr=1e-06" and jobs[0][2][0] == "ib0"
    assert len({option for _, _, options in jobs for option in options if option.startswith("--job-name")}) == 2


def test_a_sweep_keeps_names_as_typed_and_variables_as_references(home, monkeypatch):
    monkeypatch.setenv("RUNS", "of-the-day")
    submit(TINY, ["logger.wandb.project=1.10,1.20", "logger.log_dir=logs/${oc.env:RUNS}"], time="5", multirun=True)
    found = sorted((config.logger.wandb.project, config.logger.log_dir) for config, _, _ in sent(home))
    assert found == [(name, f"logs/of-the-day/project={name}") for name in ("1.10", "1.20")]
    assert not any("of-the-day" in script.read_text() for script in home.glob("code_snapshots/*/continue.sh"))


def test_the_job_accepts_what_a_parent_left_over(home, caplog):
    (home / "my.yaml").write_text(f"defaults: {TINY}\ndata: {{train: {{_override_: true, dataset_name: Sums}}}}")
    submit("my.yaml", time="5")
    assert sent(home)[0][0] == load_config("my.yaml")
    caplog.clear()
    with planned_recipe(str(next(home.glob("code_snapshots/*/recipe.yaml"))), []):
        assert "No data set uses" not in caplog.text


def test_sweeps_multiply_and_keep_quoted_text_whole():
    points = expand(["+a.x='p,q','r/s'", "b=range(2)", "c=[1,2]"])
    assert [point.overrides for point in points] == [
        (f"+a.x={x}", f"b={b}", "c=[1,2]") for x in ("'p,q'", "'r/s'") for b in (0, 1)
    ]
    assert len({point.label for point in points}) == 4 and not any("/" in point.label for point in points)


def test_a_dry_run_prices_the_chain_and_writes_nothing(home, caplog):
    overrides = ["cluster={num_nodes:2,gpus_per_node:8}", "checkpointing.enabled=true"]
    with caplog.at_level(logging.INFO, "nemo_rl"):
        submit(TINY, overrides, time="90", runs=3, dry_run=True)
    assert "Total GPU hours: 72" in caplog.text and "--gres=gpu:8" in caplog.text
    assert [path.name for path in home.iterdir()] == ["sbatch"]


def test_a_reward_is_frozen_with_its_package_and_keeps_its_data(home):
    (package := home / "my_rewards").mkdir()
    (package / "score.py").write_text(
        "from pathlib import Path\n"
        "def reward(attempt):\n"
        "    import my_bonus\n"
        "    return my_bonus.BONUS + int(Path(__file__).with_name('table.txt').read_text())\n"
    )
    (package / "table.txt").write_text("40")
    (home / "my_bonus.py").write_text("BONUS = 2")
    (home / "random.py").write_text("raise SystemExit('hides the standard library')")
    submit(TINY, ["env.letters.reward=my_rewards.score.reward"], time="5")
    for edited in (package / "score.py", home / "my_bonus.py"):
        edited.write_text("raise SystemExit('not the snapshot')")
    ((_, path, _),) = sent(home)
    code = "import random, nemo_rl, my_rewards.score as own; print(own.reward(None), nemo_rl.__file__)"
    value, file = subprocess.check_output([sys.executable, "-Pc", code], env={"PYTHONPATH": path}, text=True).split()
    assert value == "42" and Path(file).is_relative_to(home / "code_snapshots")


def test_a_custom_loss_and_advantage_estimator_run_from_the_snapshot(home, caplog):
    (home / "ideas").mkdir()
    (home / "ideas/snapshot_loss.py").write_text("def loss(batch): ...\ndef advantages(batch): ...\n")
    overrides = ["++loss_fn.custom=ideas/snapshot_loss.py:loss"]
    overrides += ["++grpo.adv_estimator.custom=ideas/snapshot_loss.py:advantages"]
    with caplog.at_level(logging.INFO, "nemo_rl"):
        submit(TINY, overrides, time="5", dry_run=True)
    submit(TINY, overrides, time="5")
    ((config, path, _),) = sent(home)
    (copy,) = home.glob("code_snapshots/*/reward-*/snapshot_loss.py")
    assert (config.loss_fn.custom, config.grpo.adv_estimator.custom) == (f"{copy}:loss", f"{copy}:advantages")
    assert f"{copy}:loss" in caplog.text and str(copy.parent) in path.split(":") and not copy.is_symlink()


@pytest.mark.parametrize(
    ("overrides", "options", "expected"),
    [
        ([], {"time": None}, "no time limit"),
        ([], {"runs": 2}, "checkpointing.enabled = false\n.*start from step 1"),
        (["cluster.segment_size=2"], {}, "does not divide"),
        (["env.letters.reward=nowhere.reward"], {}, "cannot be imported"),
        (["+policy.megatron_cfg.env_vars.T=a-secret-of-some-length"], {}, "T\n.*holds the value of HF_TOKEN"),
        (["+policy.megatron_cfg.env_vars.MY_TOKEN=typed-here"], {}, "Export MY_TOKEN"),
        (["+policy.megatron_cfg.env_vars.HFTOKEN=a-secret-typed-here"], {}, "Export HFTOKEN"),
        (["policy.megatron_cfg={env_vars:{DB_PASS:a-secret-typed-here}}"], {}, "Export DB_PASS"),
        (["+policy.tokenizer.chat_template_kwargs.api_key=a-secret-typed-here"], {}, "Export API_KEY"),
        ([f"{LR}=0,000001"], {"multirun": True}, "two runs"),
        (["grpo.seed=1,2"], {}, "Commas make a sweep"),
        (["grpo.num_prompts_per_step=4,-1"], {"multirun": True}, "num_prompts_per_step = -1"),
        (["grpo.seed=1,1"], {"multirun": True}, "one twice"),
        (["grpo.seed=range(99999999999)"], {"multirun": True}, "more than 256 runs"),
        (["grpo.seed=interval(1,2)"], {"multirun": True}, "no list of values"),
        (["grpo.seed=glob(*)"], {"multirun": True}, "no list of values"),
    ],
)
def test_a_mistake_sends_nothing(home, monkeypatch, overrides, options, expected):
    monkeypatch.setenv("HF_TOKEN", "a-secret-of-some-length")
    with pytest.raises(UserError, match=expected) as caught:
        submit(TINY, overrides, **{"time": "5"} | options)
    assert "a-secret" not in str(caught.value) and [path.name for path in home.iterdir()] == ["sbatch"]


def test_each_of_several_rewards_is_checked_and_runs_from_its_copy(home):
    (home / "listed_rewards.py").write_text("def one(attempt): return 1\ndef two(completions, scale): return [scale]")
    entries = "{function:'listed_rewards.py:one'},{function:'listed_rewards.py:two',weight:0,options:{scale:2}}"
    overrides = [f"env.letters={{reward:null,rewards:[{entries}]}}"]
    with pytest.raises(UserError, match="Did you mean scale"):
        submit(TINY, [overrides[0].replace("scale", "scael")], time="5")
    submit(TINY, overrides, time="5")
    (copy,) = home.glob("code_snapshots/*/reward-1/listed_rewards.py")
    rewards = sent(home)[0][0].env["letters"].rewards
    assert [(entry.function, entry.label) for entry in rewards] == [(f"{copy}:{name}", name) for name in ("one", "two")]


@pytest.mark.parametrize("agent", ["function: mine/solver.py:agent", "command: python mine/solver.py 'a b'", None])
def test_an_agent_runs_from_its_copy_and_keeps_its_data_sets(home, agent):
    (home / "mine").mkdir()
    (home / "mine/solver.py").write_text("async def agent(task, endpoint): ...")
    named = agent or "function: nemo_rl.agents.toy.ask_twice"
    (home / "run.yaml").write_text(f"defaults: {TINY}\nenv:\n  agent:\n    {named}\n")
    submit("run.yaml", [], time="5")
    ((config, _, _),) = sent(home)
    assert config.data.environments == ["agent"]
    env = config.env["agent"]
    if agent:
        copy = Path(env.command[1] if env.command else env.function.rpartition(":")[0])
        assert copy.is_relative_to(home / "code_snapshots") and "async def" in copy.read_text()
        assert env.function or env.command[::2] == ("python", "a b")
