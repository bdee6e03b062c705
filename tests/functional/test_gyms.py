"""The recipes, code and commands of docs/gyms.md. Where weights are needed, a small random model replaces Qwen."""

import json
import os
import re
import shlex
from functools import partial

import huggingface_hub.constants
import pytest
import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

from tests.support import one_process
from tests.support.recipes import ROOT, read_metrics, series

GUIDE = (ROOT / "docs/gyms.md").read_text()
SMALL = [
    "policy={model_name: model, precision: float32, train_global_batch_size: 8}",
    "policy={tokenizer: {name: bytes}, max_total_sequence_length: 1024}",
    "policy.generation={backend: transformers, max_new_tokens: 16}",
    "grpo={num_prompts_per_step: 2, num_generations_per_prompt: 4, max_num_steps: 1, max_val_samples: 4}",
    "cluster.gpus_per_node=0",
]
ADDED = {"rehearse": ["--offline", "--in-process"], "eval": SMALL, "train": SMALL}
pytestmark = pytest.mark.nightly


@pytest.fixture
def run(tmp_path):
    """Runs the guide's command that starts with these words, beside the guide's files."""
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", GUIDE, re.S):
        (tmp_path / name).write_text(text)
    torch.manual_seed(0)
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    model = Qwen2ForCausalLM(Qwen2Config(**sizes, num_attention_heads=2, num_key_value_heads=2))
    model.save_pretrained(tmp_path / "model")

    def run(words, *overrides):
        (line,) = re.findall(rf"^uv run nemo-rl ({re.escape(words)}.*)$", GUIDE, re.M)
        command, *arguments = shlex.split(line)
        arguments += [*overrides, *ADDED.get(command, [])]
        return one_process.run(command, *arguments, prepare=partial(without_the_hub, tmp_path)).stdout

    return run


def without_the_hub(folder):
    os.chdir(folder)
    os.environ["HF_HUB_OFFLINE"] = "1"
    huggingface_hub.constants.HF_HUB_OFFLINE = True


def scores_in(folder):
    (path,) = folder.glob("logs/*/eval_001/scores.json")
    return json.loads(path.read_text())


def test_the_puzzles(run, tmp_path):
    fewer = "data.default.size=60"
    assert "Passed" in run("check --config puzzles.yaml")
    scored = run("score --config puzzles.yaml", fewer)
    assert scored.count("(env.gym)") == 2 and "warning: All" not in scored
    assert "The rehearsal passed" in run("rehearse --config puzzles.yaml", fewer)
    run("eval --config puzzles.yaml", fewer)
    scores = scores_in(tmp_path)
    assert [scores[f"dataset/{task}/prompts"] for task in ("countdown", "maze")] == [2, 2]
    assert scores["verifier_failures"] == 0 and "reward/correct" in scores


def test_the_server_and_an_agent_of_ones_own(run, tmp_path):
    from tests.support import openenv_servers as servers

    with servers.running(sessions=64) as server:
        url = f"env.agent.options.url={server.url}"
        assert "Passed" in run("check --config served.yaml", url)
        assert server.resets == []
        run("eval --config served.yaml", url, "env.agent.max_calls=2")
        assert len(server.resets) == 4 and len(server.actions) == 8
        assert scores_in(tmp_path)["reward"] == 2 * 0.25
        assert "The rehearsal passed" in run("rehearse --config served.yaml", url, "env.agent.max_calls=2")
        assert len(server.resets) > 4

    with servers.running(action=servers.Guess, environment=servers.Hinting, sessions=64) as server:
        run("train --config served.yaml", f"env.agent.options.url={server.url}", "env.agent.max_calls=2")
    metrics = read_metrics(tmp_path / "logs/grpo_math_1B")
    assert series(metrics, "train/agent_crashes") == [0] and series(metrics, "train/calls_per_sample") == [2]
    assert len({action["guess"] for action in server.actions}) > 1
    assert series(metrics, "train/reward") == [len(server.actions) / len(server.resets)]
