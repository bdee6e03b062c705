import asyncio
import socket
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from nemo_rl.agents.chat import ChatToolCall, ContextFull
from nemo_rl.agents.task import Task
from nemo_rl.config import load_config
from nemo_rl.config.problems import RecipeError
from nemo_rl.data.examples import load_examples
from nemo_rl.environments.functions import checked_import
from tests.support import one_process
from tests.support.endpoint import Scripted, in_a_thread, reply
from tests.support.recipes import read_metrics, series

RECIPE = "grpo-glm5.2-tiny-1n0g-megatron-openenv"
slow = pytest.mark.slow  # openenv takes seconds to import
pytestmark = pytest.mark.xdist_group("openenv")


@pytest.fixture(scope="module")
def servers():
    from tests.support import openenv_servers

    return openenv_servers


@pytest.fixture(scope="module")
def episode(servers):
    """Gives a coroutine that plays one episode, whose policy says `script`."""
    from nemo_rl.agents.openenv import play

    async def episode(url, *script, row=None, prompt="Play.", max_calls=5, **options):
        policy = Scripted(*(reply(said) if isinstance(said, str) else said for said in script))
        task = Task([{"role": "user", "content": prompt}], None, row or {}, [], 0, max_calls)
        reward = await play(task, keys.enter_context(endpoint_for(policy)), url, **options)
        last = policy.requests[-1]
        return SimpleNamespace(reward=reward, texts=[m["content"] for m in last.messages], request=last)

    with in_a_thread() as endpoint_for, ExitStack() as keys:
        yield episode


def calls(*amounts, name="add"):
    return reply("", calls=[ChatToolCall(f"call_{n}", name, {"amount": a}) for n, a in enumerate(amounts)])


def test_seeds_repeat_and_those_of_validation_are_others():
    def seeds(*overrides):
        splits = load_examples(load_config(RECIPE, ["data.train.size=50", *overrides]))
        return [[example.row["seed"] for example in part] for part in (splits.train, splits.validation)]

    train, validation = seeds("data.validation={dataset_name: Seeds, size: 20}", "data.train.split_validation_size=0")
    assert (len(train), len(validation), len({*train, *validation})) == (50, 20, 70)
    assert seeds() == seeds() and not set(seeds()[0]) & set(seeds("grpo.seed=1")[0])


def test_without_the_extra_the_message_has_the_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "openenv", None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "needs_openenv.py").write_text("import openenv")
    with pytest.raises(RecipeError, match="uv sync --extra openenv"):
        checked_import("env.agent.function", f"{tmp_path}/needs_openenv.py:play")


@slow
def test_an_episode_sums_its_rewards_until_it_is_done_or_has_no_call_or_no_context_left(servers, episode):
    with servers.running() as server:
        done = asyncio.run(episode(server.url, reply(" a\n", reasoning="Hm."), "end", "unsaid"))
        assert done.reward == 0.5 and done.texts == ["Play.\n\nSpeak.", " a\n", "Step 1."]
        assert server.actions == [{"text": "a"}, {"text": "end"}] and not server.open
        assert asyncio.run(episode(server.url.replace("http", "ws") + "/", max_calls=3)).reward == 0.75
        assert asyncio.run(episode(server.url, "a", ContextFull(9, 8))).reward == 0.25
        with pytest.raises(ValueError, match="refused the conversation"):
            asyncio.run(episode(server.url, ContextFull(9, 8)))


@slow
def test_reset_gets_the_rows_seed_and_arguments_over_the_recipes(servers, episode):
    rows = [{"seed": 0}, {"seed": "12", "reset": '{"level": 2}'}, {"reset": {"seed": 3, "level": None}}]
    with servers.running() as server:
        for row in [*rows, {"id": 1}, {"id": 1}, {"id": 2}]:
            asyncio.run(episode(server.url, "end", row=row, reset={"level": 1}))
        assert server.resets[:3] == [{"seed": 0, "level": 1}, {"seed": 12, "level": 2}, {"seed": 3, "level": 1}]
        assert server.resets[3] == server.resets[4] != server.resets[5]
        assert asyncio.run(episode(server.url, "end", row={"seed": 4}, prompt="(seed 4)")).texts == ["Speak."]
        with pytest.raises(ValueError, match="not a whole number"):
            asyncio.run(episode(server.url, row={"seed": "abc"}))


@slow
@pytest.mark.parametrize(
    ("action", "wrong", "right", "sent"),
    [
        ("Run", [], "Try:\n```python\nprint(1)\n```", {"code": "print(1)"}),
        ("Pick", ["four", "4.5"], " 4\n", {"number": 4}),
        ("Move", ["[", "[]", '{"piece": "king", "squares": 2}'], '```\n{"piece": "rook", "squares": 2}\n```', None),
    ],
)
def test_text_becomes_the_servers_action_and_a_mistake_goes_back(servers, episode, action, wrong, right, sent):
    with servers.running(action=getattr(servers, action)) as server:
        played = asyncio.run(episode(server.url, *wrong, right, max_calls=len(wrong) + 1))
        assert server.actions == [sent or {"piece": "rook", "squares": 2}] and played.reward == 0.25
        assert [text[:6] for text in played.texts[2::2]] == ["Error:"] * len(wrong)
        assert ("schema" in played.texts[0]) == bool(wrong)


@slow
def test_both_mappings_can_be_replaced(servers, episode):
    def action(move, observation):
        if move == "?":
            raise ValueError("Say more.")
        return None if move == "bye" else {"number": len(move) + len(observation["text"])}

    with servers.running(action=servers.Pick) as server:
        options = {"action": action, "observation": lambda seen: seen["text"].upper()}
        played = asyncio.run(episode(server.url, "?", "abc", "bye", **options))
        assert played.texts == ["Play.\n\nSPEAK.", "?", "Error: Say more.", "abc", "STEP 1."]
        assert server.actions == [{"number": 9}] and played.reward == 0.25
        with pytest.raises(RuntimeError, match="VALIDATION_ERROR"):
            asyncio.run(episode(server.url, action=lambda move, observation: {"numbre": 1}))


@slow
def test_mcp_tools_are_offered_and_run_in_the_episodes_own_session(servers, episode):
    async def both(url):
        winner = episode(url, calls(1, 2), calls("x"), calls(1, name="sub"), calls(2))
        return await asyncio.gather(winner, episode(url, calls(4), "I give up."))

    with servers.running(action=servers.Counter.ACTION, environment=servers.Counter) as server:
        won, lost = asyncio.run(both(server.url))
    (tool,) = (tool["function"] for tool in won.request.tools)
    assert (tool["name"], tool["description"], tool["parameters"]["required"]) == (
        "add",
        "Adds to the total.",
        ["amount"],
    )
    answers = [message["content"] for message in won.request.messages if message["role"] == "tool"]
    assert answers[:2] == ["Now 1.", "Now 3."] and [answer[:6] for answer in answers[2:]] == ["Error:"] * 2
    assert (won.reward, lost.reward, lost.texts) == (1, 0, ["Play.", "", "Now 4."])


@slow
def test_episodes_wait_for_a_full_server_and_say_so_if_it_stays_full(servers, episode, monkeypatch, caplog):
    monkeypatch.setattr("nemo_rl.agents.openenv.connection._SECONDS_TO_WARN", 0)

    async def crowd(server):
        played = await asyncio.gather(*(episode(server.url, "a", "end") for _ in range(6)))
        assert [(own.reward, own.texts[-1]) for own in played] == [(0.5, "Step 1.")] * 6
        holding = asyncio.create_task(episode(server.url, "hang"))
        while {"text": "hang"} not in server.actions:
            await asyncio.sleep(0.01)
        for _ in range(5):  # the refusal races with the first message
            with pytest.raises(ConnectionError, match=r"stayed full.*1/1.*max_agents"):
                await episode(server.url, max_wait_s=0)
        holding.cancel()
        await asyncio.wait([holding])

    with servers.running(sessions=1) as server:
        asyncio.run(crowd(server))
    assert caplog.text.count("Episodes wait for up to") == 1


@slow
def test_a_server_that_raises_hangs_dies_or_is_down_fails_the_episode_by_name(servers, episode):
    async def dying():
        await asyncio.to_thread(server.stop)
        return reply()

    async def restarted():
        waiting = asyncio.create_task(episode(server.url, "end"))
        await asyncio.sleep(0.1)
        with servers.running(port=server.port):
            return await waiting

    with servers.running() as server:
        with pytest.raises(RuntimeError, match="failed to step: 'no such square'"):
            asyncio.run(episode(server.url, "raise"))
        with pytest.raises(TimeoutError, match="step_timeout_s"):
            asyncio.run(episode(server.url, "hang", step_timeout_s=2))
        with pytest.raises(ConnectionError, match="not an OpenEnv server"):
            asyncio.run(episode(f"{server.url}/other"))
        with pytest.raises(ConnectionError, match="closed the session in a step"):
            asyncio.run(episode(server.url, dying))
    with pytest.raises(ConnectionError, match="cannot be reached"):
        asyncio.run(episode(server.url, max_wait_s=0))
    assert asyncio.run(restarted()).reward == 0.25


@pytest.mark.nightly
def test_a_run_trains_on_a_server_masks_its_failures_and_stops_without_one(servers, tmp_path):
    class Flaky(servers.Echo):
        def reset(self, seed=None):
            super().reset(seed)
            self.fails = next(numbers) == 3
            return servers.Heard(text="a")

        def step(self, action):
            super().step(servers.Say(text="raise" if self.fails else action.text))
            return servers.Heard(text="b", reward=float(action.text < "c"))

    numbers = iter(range(1000))
    small = ["grpo.max_num_steps=1", "grpo.num_prompts_per_step=2", "grpo.val_at_start=false", "grpo.val_at_end=false"]
    small += ["env.agent.max_calls=2"]
    with servers.running(environment=Flaky) as server:
        url = f"env.agent.options.url={server.url}"
        said = one_process.run(*one_process.training(tmp_path / "up", *small, url, recipe=RECIPE)).stdout
    metrics = read_metrics(tmp_path / "up")
    assert series(metrics, "train/agent_crashes") == [1] and "no such square" in said
    assert series(metrics, "train/token_mult_prob_error")[0] < 1.001 and series(metrics, "train/grad_norm")[0] > 0
    assert len(server.resets) == 16 and len({reset["seed"] for reset in server.resets}) == 2

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"env.agent.options.url=http://127.0.0.1:{deaf.getsockname()[1]}"
        said = one_process.run(*one_process.training(tmp_path / "down", *small, url, recipe=RECIPE), status=1).stderr
    assert "Start it, or correct options.url" in said
