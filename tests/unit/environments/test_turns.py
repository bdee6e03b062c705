"""Episodes of several turns, with steps and with tools."""

import json
import re

import jinja2
import pytest

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.environment import Environment
from nemo_rl.environments.errors import CallFailed
from nemo_rl.environments.failures import Failures
from nemo_rl.environments.score import Score
from nemo_rl.errors import RunError, UserError
from tests.support.rollouts import episodes

REWARDS, CALCULATOR = "tests.support.rewards", "nemo_rl.environments.calculator.calculate"
COUNT_DOWN = {"step": f"{REWARDS}.count_down", "options": {"start": 3}}
TOOLS = {"reward": "nemo_rl.environments.toy.last_integer", "tools": [CALCULATOR, f"{REWARDS}.look_up"]}
CALLS = {
    "qwen": "<tool_call>\n{{ f | tojson }}\n</tool_call>",
    "llama": '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
    "glm": "<tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key>"
    "<arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>",
    "qwen3.5": "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
    "{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
}


def template(call):
    return (
        "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
        "{% for m in messages %}({{ m.role }}){{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}<eos>{% endfor %}(assistant)"
    )


def qwen_call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def with_tools(first, style="qwen", **settings):
    """The model says `first`, and then repeats what it was last told."""

    def speak(text):
        return re.findall(r"\(tool\)(.*?)<eos>", text)[-1] if "(tool)" in text else first

    settings = {"gold": "42", "template": template(CALLS[style]), "max_turns": 3} | settings
    (trajectory,), engine = episodes(speak, ["q"], TOOLS | settings.pop("env", {}), **settings)
    return trajectory, engine.hf.decode([*trajectory.prompt, *trajectory.response]), engine


def test_tokens_are_appended_as_the_template_has_them_and_only_the_policys_are_trained():
    (own,), engine = episodes(lambda _: "ok", ["q"], COUNT_DOWN, template=template(""), max_turns=9)
    hf = engine.hf
    assert hf.decode(own.response) == "ok<eos>(user)2 left<eos>(assistant)ok<eos>(user)1 left<eos>(assistant)ok<eos>"
    assert (
        hf.decode(own.response[own.loss_mask]) == "ok<eos>" * 3 and (own.logprobs == -own.response[own.loss_mask]).all()
    )
    assert (own.turns, own.reward, own.components) == (3, 9, {"turns": 3, "remembered": 6})
    assert [request.stop_strings for request in engine.requests] == [None, ("stop 2",), ("stop 1",)]
    assert len({request.seed for request in engine.requests}) == 3
    assert engine.requests[-1].prompt.tolist() == [*own.prompt, *own.response[:-3]]


def test_a_response_that_is_cut_gets_the_end_of_its_turn_from_the_template():
    (own,), engine = episodes(lambda _: "okay", ["q"], COUNT_DOWN, template=template(""), max_turns=2, max_new_tokens=2)
    assert engine.hf.decode(own.response) == "ok<eos>(user)2 left<eos>(assistant)ok" and own.loss_mask.sum() == 4


@pytest.mark.parametrize("room", range(20, 76, 5))
def test_an_episode_never_outgrows_the_context_or_ends_with_the_environments_tokens(room):
    env = COUNT_DOWN | {"step": f"{REWARDS}.count_down_async"}
    (own,), _ = episodes(lambda _: "ok", ["q"], env, template=template(""), max_turns=9, max_total_tokens=room)
    assert len(own.prompt) + len(own.response) <= room and own.loss_mask[-1] and own.truncated


@pytest.mark.parametrize(
    ("style", "call"),
    [
        ("qwen", 'Let me see. <tool_call>\n{"name": "calculate", "arguments": {"expression": "6*7"}}\n</tool_call>'),
        ("llama", '{"name": "calculate", "parameters": {"expression": "6*7"}}'),
        ("glm", "<tool_call>calculate\n<arg_key>expression</arg_key>\n<arg_value>42</arg_value>\n</tool_call>"),
        (
            "qwen3.5",
            "<tool_call>\n<function=calculate>\n<parameter=expression>\n6*7\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
def test_a_call_is_read_in_the_format_that_the_template_writes(style, call):
    own, text, _ = with_tools(call, style)
    assert text == f"[calculate][look_up](user)q<eos>(assistant){call}<eos>(tool)42<eos>(assistant)42<eos>"
    assert (own.reward, own.counts) == (1, {"tool_calls": 1, "invalid_tool_calls": 0})


def test_several_calls_are_answered_in_order_and_one_that_is_only_thought_of_is_not():
    calls = [qwen_call("calculate", expression="1"), "</think>", qwen_call("look_up", city="Paris", floors=2)]
    _, text, _ = with_tools("".join([*calls, qwen_call("calculate", expression="1/0")]))
    assert re.findall(r"\(tool\)(.*?)<eos>", text) == ['{"found": 2}', "Error: division by zero."]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("<tool_call>{oops", "could not be read"),
        ("<tool_call>" + "[" * 900, "could not be read"),
        (qwen_call("abacus"), "there is no tool abacus"),
        (qwen_call("calculate"), "'expression' is a required property"),
        (qwen_call("calculate", expression=7), "7 is not of type 'string'"),
        (qwen_call("calculate", expression="7", base=2), "'base' was unexpected"),
        (qwen_call("look_up", city="Paris", floors=3.0), "3.0 is not of type 'integer'"),
        (qwen_call("calc\ud83d"), "could not be read"),
    ],
)
def test_the_model_is_told_of_its_mistake(call, expected):
    own, text, _ = with_tools(call, env={"reward": f"{REWARDS}.unsound_async"})
    assert expected in text and own.reward is not None and own.counts["invalid_tool_calls"] == 1


def test_a_call_in_reasoning_that_never_ends_is_not_made():
    own, text, _ = with_tools("<think>" + qwen_call("calculate", expression="42"))
    assert "(tool)" not in text and own.reward == 0


@pytest.mark.parametrize("style", ["qwen3.5", "glm"])
@pytest.mark.parametrize(
    "values",
    [[True, [False, None], None, 7, "True"], [False, [], "'quoted'", "true", "None"], [True, [], "7", "1.5", "[1]"]],
)
def test_each_value_is_read_back_as_the_template_writes_it(style, values):
    arguments = dict(zip(["window", "seats", "note", "code", "name"], values, strict=True))
    call = jinja2.Template(CALLS[style]).render(f={"name": "book", "arguments": arguments})
    env = {"tools": [f"{REWARDS}.book"], "reward": f"{REWARDS}.unsound_async"}
    assert f"(tool){json.dumps(values)}<eos>" in with_tools(call, style, env=env)[1]


def test_an_optional_argument_may_be_null():
    _, text, _ = with_tools(qwen_call("look_up", city="Paris", floors=None))
    assert '(tool){"found": null}' in text


def test_in_a_mix_one_failure_of_a_rare_environment_is_borne_and_all_of_them_are_not():
    rare = Environment("rare", EnvConfig(), inline=True)
    failures = Failures(rare, episodes=2, whole_batch=256)
    failures.note(Score(failures={"": CallFailed("503")}), "row 1")
    with pytest.raises(RunError, match="2 of 2"):
        failures.note(Score(failures={"": CallFailed("503")}), "row 1")


def test_a_tool_or_a_step_that_fails_masks_its_episode_alone():
    replies = iter(["ok", "raise", "ok", "ok"])
    own, _ = episodes(lambda _: next(replies), ["q"] * 2, COUNT_DOWN | {"max_failure_rate": 0.5}, max_turns=3)
    assert [trajectory.reward for trajectory in own] == [9, None]
    with pytest.raises(RunError, match=r"A tool or the reward of env.mine failed on 1 of 1 .*KeyError: 'Rome'"):
        with_tools(qwen_call("look_up", city="Rome"))
    with pytest.raises(RunError, match="returned 1, not a Reply"):
        episodes(str, ["q"], {"step": f"{REWARDS}.not_a_reply"})


@pytest.mark.parametrize(
    ("env", "chat_template", "expected"),
    [
        (TOOLS, template(""), "writes no tool calls"),
        (TOOLS | {"tools": [f"{REWARDS}.zero"]}, None, "cannot be described to the model"),
        (TOOLS | {"tools": [CALCULATOR] * 2}, None, "Another tool is called calculate"),
        (COUNT_DOWN, "{{ messages[0].content }}", "leaves out earlier responses"),
    ],
)
def test_what_the_template_cannot_show_is_refused(env, chat_template, expected):
    with pytest.raises(UserError, match=expected):
        episodes(str, ["q"], env, template=chat_template, max_turns=2)


def test_nemo_rls_batched_step(tmp_path):
    (tmp_path / "theirs.py").write_text(
        """
import numpy as np
import ray
from nemo_rl.environments.interfaces import EnvironmentInterface, EnvironmentReturn

@ray.remote
class Guess(EnvironmentInterface[dict]):
    def __init__(self, cfg):
        self.hint = cfg["hint"]

    def step(self, message_log_batch, metadata):
        right = np.array([log[-1]["content"] == own["ground_truth"] for log, own in zip(message_log_batch, metadata)])
        metadata = [own | {"level": own["level"] + 1} for own in metadata]
        seen = [{"role": "environment", "content": f"{self.hint}{own['level']}"} for own in metadata]
        return EnvironmentReturn(seen, metadata, [None] * len(right), right * 1.0, right, None)
"""
    )
    env = {"step": f"{tmp_path}/theirs.py:Guess", "options": {"hint": "try "}}
    own, engine = episodes(lambda text: text[-1], ["q"] * 40, env, gold="5", max_turns=9)
    assert {(engine.hf.decode(t.response), t.reward) for t in own} == {(" <eos>try 44<eos>try 55<eos>", 1)}
