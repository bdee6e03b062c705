"""Whole runs and commands with agents."""

import json
import os
import re
import shlex
import signal
import sys
from functools import partial
from pathlib import Path

import pytest

from nemo_rl.config import load_config
from nemo_rl.config.metrics import training_metrics
from nemo_rl.records.dump import read_dump
from tests.functional.test_vllm import VLLM
from tests.support import one_process
from tests.support.agent_runs import assert_trained_on_trees, mix_of
from tests.support.agents import pids_in
from tests.support.models import VOCAB
from tests.support.processes import running, survivors, wait_until
from tests.support.recipes import REPLAY, ROOT, SHORT, TINY, command, on_checkpoint, read_metrics, run, series, train
from tests.unit.agents.test_running import agent_overrides

AGENT = f"{TINY}-agent"
SDKS = ["chat_completions", "responses", "messages", "framework"]


@pytest.mark.vllm
@pytest.mark.nightly
def test_agents_of_both_sdks_and_of_pydantic_ai_train_against_vllm(checkpoints, tmp_path):
    overrides = [*SHORT, *VLLM, *on_checkpoint(checkpoints["vllm-dense"]), *mix_of(tmp_path, VOCAB, SDKS)]
    overrides = [own for own in overrides if not own.startswith("env.letters")]
    metrics = train(tmp_path, *overrides, f"grpo.rollout_dumps.write_dir={tmp_path}/dumps")
    assert len(metrics) == 3
    assert_trained_on_trees(metrics, tmp_path / "dumps", SDKS)


@pytest.mark.nightly
def test_asynchronous_trees_replay_their_routing_and_train_again_from_their_dumps(checkpoints, tmp_path):
    agents = ["chat_completions", "command"]
    overrides = [*on_checkpoint(checkpoints["glm5.2"]), *mix_of(tmp_path, VOCAB, agents), *REPLAY]
    overrides += ["grpo={max_num_steps:3,async_grpo:{enabled:true}}", "policy.generation.colocated.enabled=false"]
    overrides += ["policy.megatron_cfg.optimizer.lr=1e-6"]
    first = one_process.train(tmp_path / "first", *overrides, f"grpo.rollout_dumps.write_dir={tmp_path}/dumps")
    assert_trained_on_trees(first, tmp_path / "dumps", agents, limit=1.05)
    assert (
        max(series(first, "train/fresh_logprob_error")) < 1e-3 and max(series(first, "train/max_trajectory_age")) == 1
    )
    again = one_process.train(tmp_path / "again", *overrides, f"grpo.rollout_dumps.read_dir={tmp_path}/dumps")
    assert series(again, "train/grad_norm") == pytest.approx(series(first, "train/grad_norm"), rel=1e-4)


@pytest.mark.slow
def test_failed_agents_are_in_the_metrics_the_dumps_and_the_samples(tmp_path):
    overrides = agent_overrides(tmp_path, ["silent", "branch", "raise", "fine"], reward_noise=0.1, num_workers=1)
    overrides += ["grpo={max_num_steps:1,num_generations_per_prompt:2}", *REPLAY]
    (row,) = one_process.train(tmp_path, *overrides, f"grpo.rollout_dumps.write_dir={tmp_path}/dumps")
    counted = "agent_no_calls agent_crashes agent_timeouts verifier_failures num_valid_samples calls_per_sample"
    assert [row[f"train/{name}"] for name in counted.split()] == [2, 2, 0, 4, 4, 1.25]
    own = set(training_metrics(load_config(TINY, overrides))) - set(training_metrics(load_config(TINY)))
    assert len(own) > 10 and {f"train/{name}" for name in own} <= row.keys()
    assert len(read_dump(tmp_path / "dumps/step_1.parquet")[1]) == 8
    shown = one_process.run("samples", tmp_path, "--limit=8").stdout
    assert "KeyError" in shown and re.search("branch +message 3", shown)


@pytest.mark.slow
def test_the_guide_leads_from_an_agent_to_a_run(tmp_path):
    guide = (ROOT / "docs/agents.md").read_text()
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", guide, re.S):
        (tmp_path / name).write_text(text)
    printed = {}
    for _, *arguments in map(shlex.split, re.findall(r"^uv run (.*)$", guide, re.M)):
        result = one_process.run(*arguments, prepare=partial(as_under_uv, tmp_path))
        printed[arguments[0]] = result.stdout + result.stderr
    assert list(printed) == ["check", "train", "samples", "eval"] and "warning" not in "".join(printed.values())
    metrics = read_metrics(tmp_path / "logs/solver")
    assert min(series(metrics, "train/calls_per_sample")) > 1 and max(series(metrics, "train/grad_norm")) > 0
    assert len(series(metrics, "validation/accuracy")) == 2
    scores = tmp_path / "logs/solver/eval_001/scores.json"
    assert "reward/correct" in json.loads(scores.read_text())


def as_under_uv(folder):
    os.chdir(folder)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


@pytest.mark.nightly
@pytest.mark.parametrize(("kind", "number"), [("function", signal.SIGKILL), ("command", signal.SIGINT)])
def test_no_agent_outlives_the_driver(tmp_path, kind, number):
    overrides = [*SHORT, *agent_overrides(tmp_path, ["block parent"], kind), "cluster.in_process=true"]
    with running(command(tmp_path, *overrides, "grpo={num_prompts_per_step:1,num_generations_per_prompt:2}")) as driver:
        wait_until(lambda: len(pids_in(tmp_path / "block parent.txt")) == 6, driver)
        family = driver.children(recursive=True)
        assert set(pids_in(tmp_path / "block parent.txt")) < {own.pid for own in family}
        driver.send_signal(number)
        _, errors = driver.communicate(timeout=60)
    assert survivors(family) == [] and "Traceback" not in errors


@pytest.mark.nightly
def test_a_breakpoint_stops_in_an_agent_and_quitting_ends_the_run(tmp_path):
    overrides = [*SHORT, *agent_overrides(tmp_path, ["debug"]), "cluster.in_process=true"]
    arguments = command(tmp_path, *overrides, "grpo={num_prompts_per_step:1,num_generations_per_prompt:2}")
    result = run(arguments, input="p task.prompt * 2\nq\n")
    assert "debugdebug" in result.stdout and result.returncode == 130 and "Traceback" not in result.stderr


@pytest.mark.nightly
def test_a_tool_loop_rehearses_and_its_reward_is_scored_alone():
    recipe = "grpo-glm5.2-8n8g-megatron-lora-agent"
    env = load_config(recipe).env["agent"]
    overrides = [f"env.agent={{function:{env.function},reward:{env.reward}}}", "cluster.in_process=true"]
    overrides += ["policy={tokenizer:{name:bytes},max_total_sequence_length:1024}", "data.train.dataset_name=Products"]
    assert "Agents call" in one_process.run("rehearse", "--config", TINY, "--offline", *overrides).stdout
    assert "the agent of env.agent is not run" in one_process.run("score", "--config", recipe, "--limit=3").stdout
    assert "Run nemo-rl eval" in one_process.run("score", "--config", AGENT, status=2).stderr


@pytest.mark.nightly
def test_the_tiny_recipe_learns(tmp_path):
    one_process.run(*one_process.training(tmp_path, recipe=AGENT))
    accuracy = series(read_metrics(tmp_path), "validation/accuracy")
    assert accuracy[0] < 0.3 and accuracy[-1] > 0.8
