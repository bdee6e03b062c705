"""Runs in which a random model is called by the agents of sdk_agents.py."""

import json
import sys

from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.tokenizer_files import load_tokenizer
from nemo_rl.records.dump import read_dump
from tests.support import sdk_agents
from tests.support.recipes import series


def tool_calling_tokenizer(folder, size):
    """Bytes, and in the rest of the vocabulary whole tool calls, which no client writes back as they are spelled."""
    hf = load_tokenizer(TokenizerConfig(name="bytes"), None)
    calls = ({"name": "add", "arguments": {"b": number, "a": 1}} for number in range(size - len(hf)))
    hf.add_tokens([f"<tool_call>{json.dumps(call, separators=(' ,', ':'))}</tool_call>" for call in calls])
    hf.chat_template = hf.chat_template.replace("\n\n{% endfor %}", "<eos>\n{% endfor %}")
    hf.save_pretrained(folder)
    return folder


def mix_of(folder, vocabulary, agents):
    """The overrides for a run in which each of `agents` is an environment."""
    path = "tests.support.sdk_agents"
    entries = {name: f"function:{path}.{name},num_workers:1" for name in agents}
    if "command" in entries:
        entries["command"] = f"command:['{sys.executable}',-P,'{sdk_agents.__file__}']"
    data = ",".join(f"{{dataset_name:Sums,weight:1,env_name:{name}}}" for name in agents)
    return [
        f"data.train=[{data}]",
        *(f"env.{name}={{{entry},max_failure_rate:0}}" for name, entry in entries.items()),
        f"grpo={{num_prompts_per_step:{len(agents)},num_generations_per_prompt:4}}",
        f"policy.tokenizer.name={tool_calling_tokenizer(folder / 'tokenizer', vocabulary)}",
        "policy.max_total_sequence_length=512",
    ]


def assert_trained_on_trees(metrics, dumps, agents, limit=1.001):
    assert max(series(metrics, "train/token_mult_prob_error")) < limit and min(series(metrics, "train/grad_norm")) > 0
    assert min(series(metrics, "train/tool_calls_per_sample")) > 0 == max(series(metrics, "train/verifier_failures"))
    for name in agents:
        assert min(series(metrics, f"train/env/{name}/avg_turns_per_sample")) >= 2
    trees = [row.trajectory for path in dumps.glob("*.parquet") for row in read_dump(path)[1]]
    # An agent branches once or twice on purpose. More would be a continuation that was not recognised.
    assert {len(tree.branches) for tree in trees} == {1, 2}
