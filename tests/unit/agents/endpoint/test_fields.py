"""Every field of a request is honoured, has no effect, or is refused by name."""

import copy
import json
import random

import pytest

from tests.support.endpoint import PARAMETERS, TOOLS, WEATHER

pytestmark = pytest.mark.xdist_group("endpoint")

CHAT, RESPONSES, MESSAGES = "/chat/completions", "/responses", "/v1/messages"
USER = {"role": "user", "content": "Weather?"}
PART = {"type": "text", "text": "Rain."}
CALLED = {"name": "weather", "arguments": '{"city": "Oslo"}'}
COMMON = {"model": "m", "temperature": 1, "top_p": 1, "stream": True}
BODIES = {
    CHAT: COMMON
    | {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}, "stop": ["END"]}
    | {
        "stream_options": {"include_usage": True},
        "messages": [
            USER,
            {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": CALLED}]},
            {"role": "tool", "tool_call_id": "c", "content": [PART]},
        ],
    },
    RESPONSES: COMMON
    | {"tools": [{"type": "function", **WEATHER}], "tool_choice": {"type": "function", "name": "weather"}}
    | {"text": {"format": {"type": "text"}}, "include": ["reasoning.encrypted_content"], "max_output_tokens": 5}
    | {
        "input": [
            USER,
            {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "c", **CALLED},
            {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "Rain."}]},
        ]
    },
    MESSAGES: COMMON
    | {"tools": [{"name": "weather", "input_schema": PARAMETERS}], "tool_choice": {"type": "tool", "name": "weather"}}
    | {"system": [PART], "thinking": {"type": "adaptive"}, "max_tokens": 5}
    | {
        "messages": [
            USER,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "weather", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [PART]}]},
        ]
    },
}


def with_part(kind):
    return [{"role": "user", "content": [PART, {"type": kind}]}]


REFUSED = [
    (CHAT, {"n": 2}, "n"),
    (CHAT, {"logprobs": True}, "logprobs"),
    (CHAT, {"presence_penalty": 0.5}, "presence_penalty"),
    (CHAT, {"logit_bias": {"1": 5}}, "logit_bias"),
    (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
    (CHAT, {"repetition_penalty": 1.1}, "repetition_penalty"),
    (CHAT, {"functions": [WEATHER]}, "functions"),
    (CHAT, {"messages": with_part("image_url")}, "messages[0].content[1].type"),
    (CHAT, {"messages": [USER, USER | {"weight": 1}]}, "messages[1].weight"),
    (CHAT, {"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type"),
    (CHAT, {"tools": []}, "tool_choice"),
    (CHAT, {"tool_choice": "sometimes"}, "tool_choice"),
    (CHAT, {"stop": list("abcde")}, "stop"),
    (CHAT, {"stop": [""]}, "stop"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"temperature": 10**400}, "temperature"),
    (CHAT, {"temperature": "1"}, "temperature"),
    (CHAT, {"top_p": 0}, "top_p"),
    (RESPONSES, {"input": with_part("input_image")}, "input[0].content[1].type"),
    (
        RESPONSES,
        {"input": [{"type": "function_call", "call_id": "c", **CALLED, "arguments": "{"}]},
        "input[0].arguments",
    ),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "gone"}]}, "input[0].id"),
    (RESPONSES, {"input": []}, "input"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (RESPONSES, {"text": {"format": {"type": "json_object"}}}, "text.format"),
    (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
    (RESPONSES, {"truncation": "auto"}, "truncation"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"conversation": "c"}, "conversation"),
    (MESSAGES, {"messages": with_part("image")}, "messages[0].content[1].type"),
    (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
    (MESSAGES, {"output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
    (MESSAGES, {"context_management": {"edits": [{"type": "compact"}]}}, "context_management.edits[0].type"),
    (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
]


def test_what_cannot_be_honoured_is_refused_by_name(agent):
    for route, change, name in REFUSED:
        response = agent.post(route, BODIES[route] | change)
        assert response.status_code == 400, change
        assert response.json()["error"]["message"].startswith(f"{name}: ")
        assert response.json().get("type") == ("error" if route == MESSAGES else None)
    assert agent.requests == []


def test_hints_neutral_values_and_nulls_leave_the_request_as_it_is(agent):
    openai = {"user": "u", "metadata": {"a": "b"}, "store": False, "prompt_cache_key": "k", "unheard_of": None}
    for route, more in {
        CHAT: openai | {"n": 1, "frequency_penalty": 0.0, "logprobs": False, "seed": 1, "reasoning_effort": "low"},
        RESPONSES: openai | {"reasoning": {"effort": "low"}, "truncation": "disabled", "parallel_tool_calls": True},
        MESSAGES: {"metadata": {"user_id": "u"}, "cache_control": {"type": "ephemeral"}, "unheard_of": None},
    }.items():
        assert [agent.post(route, BODIES[route] | extra).status_code for extra in ({}, more)] == [200, 200]
        assert agent.requests[-1] == agent.requests[-2]


def test_a_body_that_is_no_json_object_or_too_deep_is_refused(agent):
    def nested(levels):
        return json.dumps(BODIES[CHAT] | {"metadata": "X"}).replace('"X"', "[" * levels + "]" * levels).encode()

    assert agent.post(CHAT, nested(90)).status_code == 200
    for body in (b"", b"{", b"[]", b'{"a": "\xff"}', b'{"a": "\\ud800"}', b'{"a": NaN}', nested(110), nested(100_000)):
        response = agent.post(CHAT, body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, "body")


def places(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(child, dict | list):
            yield from places(child)


@pytest.mark.parametrize("route", BODIES)
def test_no_wrong_value_anywhere_ends_the_episode_or_reaches_the_session_malformed(agent, route):
    """The episode's block would raise what a call raised."""
    rng, statuses = random.Random(0), set()
    values = [None, True, -1, 0.5, "", "x", [], [None], [[]], ["x"], {}, {"type": []}, [{}], [PART], [{"type": {}}]]
    for number in range(len(list(places(BODIES[route])))):
        for value in rng.sample(values, 3):
            body = copy.deepcopy(BODIES[route])
            owner, key = list(places(body))[number]
            owner[key] = value
            statuses.add(agent.post(route, body).status_code)
    assert statuses == {200, 400}
    for message in (message for request in agent.requests for message in request.messages):
        assert message["role"] in ("system", "user", "assistant", "tool") and type(message["content"]) is str
        assert all(type(call["function"]["arguments"]) is dict for call in message.get("tool_calls", ()))


@pytest.mark.parametrize(
    ("route", "body", "remedy"),
    [
        (CHAT, {"messages": [], "n": 2}, "Send a request for each"),
        (CHAT, {"messages": [], "response_format": {"type": "json_object"}}, "force a tool"),
        ("/responses", {"text": {"format": {"type": "json_object"}}}, "force a tool"),
    ],
)
def test_a_refusal_says_what_to_do_instead(agent, route, body, remedy):
    assert remedy in agent.post(route, body).json()["error"]["message"]
