"""Real agents in real processes, against an engine that says hello."""

import asyncio
import json
import sys
from contextlib import ExitStack

import psutil
import pytest

from nemo_rl.errors import RunError
from nemo_rl.models.model import read_model
from nemo_rl.rollout.inputs import read_inputs
from nemo_rl.rollout.rollouts import Rollouts
from nemo_rl.tracking.timer import Timer
from tests.support import agents
from tests.support.agents import pids_in
from tests.support.processes import wait_until
from tests.support.recipes import tiny
from tests.support.rollouts import Speaker

KINDS = ["function", pytest.param("command", marks=pytest.mark.nightly)]


class Hello(Speaker):
    def __init__(self, tokenizer, seconds):
        super().__init__(lambda _: "hello", tokenizer)
        self.seconds, self.affinities = seconds, {}

    async def generate(self, request, affinity):
        self.affinities.setdefault(id(affinity), []).append(affinity)
        await asyncio.sleep(self.seconds)
        return await super().generate(request, affinity)


def agent_overrides(folder, prompts, kind="function", **keys):
    rows = [{"input": prompt, "crowd": len(prompts)} for prompt in prompts]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    function = f"function:tests.support.agents.obedient,options:{{folder:'{folder}'}}"
    command = f"command:['{sys.executable}',-P,'{agents.__file__}','{folder}']"
    return [
        f"env.agent={{{function if kind == 'function' else command}}}",
        *(f"env.agent.{key}={value}" for key, value in ({"max_failure_rate": 0.99} | keys).items()),
        f"data.train={{data_path:'{folder}/rows.jsonl',split_validation_size:0}}",
        "data.shuffle=false",
        "grpo={val_at_start:false,val_at_end:false}",
        "policy={tokenizer:{name:bytes},hf_config_overrides:{vocab_size:258},max_total_sequence_length:200}",
        "policy.generation.max_new_tokens=8",
    ]


def episodes(folder, prompts, kind="function", meanwhile=lambda: None, seconds=0, **keys):
    """A trajectory for each prompt, and the engine. `meanwhile` runs before the agents' processes are ended."""
    config = tiny(*agent_overrides(folder, prompts, kind, **keys)).changed({"grpo.num_generations_per_prompt": 1})

    async def work(inputs):
        engine = Hello(inputs.tokenizer, seconds)
        async with inputs.agents["agent"].serving():
            groups = await Rollouts.of(config, inputs, engine, Timer()).collect(inputs.prompts.take(len(prompts)))
            await asyncio.to_thread(meanwhile)
        return {group.prompt.example.row["input"]: group.trajectories[0] for group in groups}, engine

    before = psutil.Process().children()
    with ExitStack() as closing:
        result = asyncio.run(work(read_inputs(config, read_model(config.policy), closing)))
    new = (own.as_dict(["cmdline"]) for own in psutil.Process().children() if own not in before)  # None for a zombie
    assert [own for own in new if "reaper" in str(own)] == []
    return result


def alive(path):
    pids = pids_in(path)
    assert len(pids) >= 3
    return [own for own in psutil.process_iter(["status"]) if own.pid in pids and own.info["status"] != "zombie"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_failure_is_masked_counted_and_explained_and_costs_no_other_episode(tmp_path, kind, caplog):
    odd = "fine $(touch hacked); `x` 'é\" -- *"
    failures = {
        "raise parent": ("agent_crashes", "KeyError: 'no such thing'"),
        "exit": ("agent_crashes", "3"),
        "text": ("agent_crashes", "not a finite number"),
        "block parent": ("agent_timeouts", "env.agent.timeout_s"),
        "wait": ("agent_timeouts", "env.agent.timeout_s"),
        "chatter parent": ("agent_too_many_calls", "more than 4 calls"),
        "silent": ("agent_no_calls", "base_url and api_key"),
        "unscored": ("agent_no_rewards", "env.agent.reward"),
    }

    def only_the_failed_lose_their_children():
        for prompt in ("raise parent", "block parent", "chatter parent"):
            wait_until(lambda prompt=prompt: not alive(tmp_path / f"{prompt}.txt"), seconds=60)
        assert len(alive(tmp_path / "fine parent.txt")) == (3 if kind == "function" else 0)

    prompts = [odd, "branch", "fine parent", *failures]
    limits = {"max_calls": 4, "timeout_s": 3 if kind == "function" else 15, "max_agents": 16}
    ended, engine = episodes(tmp_path, prompts, kind, only_the_failed_lose_their_children, **limits)
    for prompt, (counter, cause) in failures.items():
        assert ended[prompt].reward is None and cause in ended[prompt].error, prompt
        assert [name for name in ended[prompt].counts if name.startswith("agent_")] == [counter]
    assert [ended[prompt].reward for prompt in prompts[:3]] == [1, 1.5, 1] and not alive(tmp_path / "fine parent.txt")
    assert (tmp_path / "cleaned up").exists() == (kind == "function")
    assert sum("chatter" in engine.hf.decode(request.prompt) for request in engine.requests) == 4

    tree = ended["branch"]
    assert tree.components == {"correct": 1, "style": 0.5} and tree.counts["calls"] == 3
    assert "message 3 (user) differs" in [branch.reason for branch in tree.branches]
    assert [message.get("reward") for message in tree.messages] == [0, None, 0, None, 1.5]
    assert sorted(map(len, engine.affinities.values())) == [1] * 8 + [3, 4]


@pytest.mark.parametrize("kind", KINDS)
def test_no_variable_leads_an_agent_to_a_provider(tmp_path, kind, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_AUTH_TOKEN", "AZURE_OPENAI_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(name, "the-real-one")
    monkeypatch.setenv("JUDGE_API_KEY", "kept")
    monkeypatch.setenv("no_proxy", "localhost")
    episodes(tmp_path, ["variables"], kind)
    seen = json.loads((tmp_path / "variables.txt").read_text())
    assert "the-real-one" not in seen.values() and seen["JUDGE_API_KEY"] == "kept"
    assert seen["OPENAI_BASE_URL"] == seen["ANTHROPIC_BASE_URL"] == seen["given"]
    assert seen["OPENAI_API_KEY"] == seen["ANTHROPIC_API_KEY"] and seen["NO_PROXY"] == "localhost,127.0.0.1"


@pytest.mark.nightly
def test_hundreds_of_agents_that_block_run_at_once_in_a_few_processes(tmp_path):
    ended, _ = episodes(tmp_path, [f"meet {number}" for number in range(200)], num_workers=2)
    assert [own.reward for own in ended.values()] == [1] * 200
    assert len({path.read_text() for path in tmp_path.glob("meet *")}) == 2


@pytest.mark.slow
def test_an_agent_that_ends_its_process_is_found_among_the_others(tmp_path):
    ended, _ = episodes(tmp_path, ["fine 1", "abort", "fine 2"], seconds=0.1)
    assert [own.reward for own in ended.values()] == [1, None, 1] and "status 7" in ended["abort"].error
    assert [own.counts["calls"] for own in ended.values()] == [1, 1, 1]


@pytest.mark.nightly
def test_rewards_score_the_last_response_a_failure_is_retried_and_the_engines_time_is_free(tmp_path):
    keys = {"reward": "tests.support.agents.is_hello", "retries": 1, "timeout_s": 2, "num_workers": 1}
    ended, _ = episodes(tmp_path, ["unscored", "fine", "flaky"], seconds=2.2, **keys)
    assert [own.reward for own in ended.values()] == [1, 2, 2] and ended["flaky"].counts["calls"] == 1


@pytest.mark.slow
def test_a_trl_reward_gets_only_the_sampled_tokens(tmp_path):
    tree = episodes(tmp_path, ["branch"], reward="tests.support.agents.length")[0]["branch"]
    assert tree.reward - 1.5 == len(tree.logprobs) < len(tree.response)


@pytest.mark.slow
def test_too_many_failures_stop_the_run_and_the_agents_that_are_left(tmp_path):
    with pytest.raises(
        RunError, match=r"(?s)The agent of env.agent failed on 1 of 2 .*agents.py:\d+.*max_failure_rate"
    ):
        episodes(tmp_path, ["block", "raise parent"], max_failure_rate=0.1)
    assert not alive(tmp_path / "raise parent.txt")
