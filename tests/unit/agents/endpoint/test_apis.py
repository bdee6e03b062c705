"""The three APIs through their real SDKs."""

import asyncio
import itertools
import json
import random

import pytest

from nemo_rl.agents.chat import ChatRequest, ContextFull, RefusedRequest
from tests.support.endpoint import CALLS, PARAMETERS, TOOLS, WEATHER, reply

pytestmark = pytest.mark.xdist_group("endpoint")

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Weather?"}
TEXT, THOUGHT = " Let me look.\n\ndata: \u2028😀 ", "Hm.\n"


def chat(agent, history, stream, **more):
    """Each of these makes one call, and extends the history as a user of that SDK would."""
    api, arguments = (
        agent.openai.chat.completions,
        {"model": "m", "messages": [SYSTEM, *history], "tools": TOOLS} | more,
    )
    if stream:
        with api.stream(**arguments, stream_options={"include_usage": True}) as events:
            list(events)
            result = events.current_completion_snapshot
    else:
        result = api.create(**arguments)
    message = result.choices[0].message
    history.append(message.model_dump())
    history += [{"role": "tool", "tool_call_id": call.id, "content": "Rain."} for call in message.tool_calls or ()]
    return result.choices[0].finish_reason, result.usage.prompt_tokens, result.usage.completion_tokens


def responses(agent, history, stream, **more):
    tools = [{"type": "function", "strict": False, **WEATHER}]
    arguments = {"model": "m", "instructions": SYSTEM["content"], "input": history, "tools": tools} | more
    if stream:
        with agent.openai.responses.stream(**arguments) as events:
            seen = list(events)
        result = seen[-1].response
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        assert "".join(e.delta for e in seen if e.type == "response.output_text.delta") == result.output_text
        done = [event.item.id for event in seen if event.type == "response.output_item.done"]
        assert done == [item.id for item in result.output]
    else:
        result = agent.openai.responses.create(**arguments)
    calls = [item for item in result.output if item.type == "function_call"]
    history += [item.model_dump(warnings=False) for item in result.output]
    history += [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain."} for call in calls]
    return result.status, result.usage.input_tokens, result.usage.output_tokens


def messages(agent, history, stream, **more):
    tools = [{"name": "weather", "description": WEATHER["description"], "input_schema": PARAMETERS}]
    arguments = {"model": "m", "max_tokens": 64, "system": SYSTEM["content"], "messages": history, "tools": tools}
    arguments |= {"thinking": {"type": "adaptive"}} | more
    if stream:
        with agent.anthropic.messages.stream(**arguments) as events:
            result = events.get_final_message()
    else:
        result = agent.anthropic.messages.create(**arguments)
    history.append({"role": "assistant", "content": [block.model_dump() for block in result.content]})
    if ids := [block.id for block in result.content if block.type == "tool_use"]:
        results = [{"type": "tool_result", "tool_use_id": one, "content": "Rain."} for one in ids]
        history.append({"role": "user", "content": results})
    return result.stop_reason, result.usage.input_tokens, result.usage.output_tokens


def as_messages(content, reasoning, calls):
    called = [{"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in calls]
    extras = {name: value for name, value in (("reasoning_content", reasoning), ("tool_calls", called)) if value}
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain."} for call in calls]
    return [{"role": "assistant", "content": content, **extras}, *results]


every_api = pytest.mark.parametrize("api", [chat, responses, messages])
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@every_api
@streamed_or_not
def test_every_kind_of_reply_is_the_same_message_when_it_comes_back(agent, api, stream):
    history, expected = [USER], [SYSTEM, USER]
    for kind in itertools.product(("", TEXT), ("", THOUGHT), ([], CALLS)):
        agent.script.append(reply(*kind))
        api(agent, history, stream)
        history.append(USER)
        expected += [*as_messages(*kind), USER]
    api(agent, history, stream)
    assert agent.requests[-1].messages == expected
    assert json.dumps(agent.requests[-1].tools) == json.dumps(TOOLS)


@streamed_or_not
@pytest.mark.parametrize(
    "api, reasons",
    [
        (chat, ["stop", "tool_calls", "length", "stop"]),
        (responses, ["completed", "completed", "incomplete", "completed"]),
        (messages, ["end_turn", "tool_use", "max_tokens", "stop_sequence"]),
    ],
)
def test_a_reply_says_why_it_ended_and_counts_its_tokens(agent, api, reasons, stream):
    agent.script += [reply(), reply(calls=CALLS), reply(finish="length"), reply(stop_string="END")]
    assert [api(agent, [USER], stream) for _ in reasons] == [(reason, 11, 7) for reason in reasons]


@every_api
def test_earlier_requests_never_change_how_a_history_reads(agent, api):
    """Histories grow side by side, and some are copied and then edited."""
    rng, branches = random.Random(0), [([USER], [SYSTEM, USER])]
    for number in range(24):
        history, expected = rng.choice(branches)
        if rng.random() < 0.3:
            task = {"role": "user", "content": rng.choice([USER["content"], f"Task {number}"])}
            branches.append((history := [task, *history[1:]], expected := [SYSTEM, task, *expected[2:]]))
        agent.script.append(reply(f"Reply {number}", "", calls := rng.choice([[], CALLS])))
        api(agent, history, False)
        assert agent.requests[-1].messages == expected
        history += [USER] * (not calls)
        expected += as_messages(f"Reply {number}", "", calls) + [USER] * (not calls)


@every_api
def test_only_the_new_part_of_a_history_is_translated_and_a_fault_in_it_has_its_own_index(agent, api):
    agent.script += [reply(calls=CALLS)] * 3
    history = [USER]
    for _ in range(3):
        api(agent, history, False)
    second, third = (request.messages[1:5] for request in agent.requests[1:])
    assert len(second) == 4 and list(map(id, second)) == list(map(id, third))
    with pytest.raises(Exception, match=rf"\[{len(history) + (api is chat)}]\.weight"):
        api(agent, [*history, USER | {"weight": 1}], False)


def test_the_settings_of_each_api_reach_the_session(agent):
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 5}
    forced = {"type": "function", "function": {"name": "weather"}}
    chat(agent, [USER], False, max_completion_tokens=9, stop="END", tool_choice=forced, extra_body=sampling)
    forced = {"type": "tool", "name": "weather"}
    messages(agent, [USER], False, max_tokens=9, stop_sequences=["END"], tool_choice=forced, extra_body=sampling)
    forced = {"type": "function", "name": "weather"}
    responses(agent, [USER], False, max_output_tokens=9, tool_choice=forced, extra_body=sampling)
    stops = [("END",), ("END",), ()]
    assert agent.requests == [
        ChatRequest([SYSTEM, USER], TOOLS, "function", "weather", 9, s, **sampling) for s in stops
    ]
    chat(agent, [USER], False, tool_choice="none", max_tokens=3)
    messages(agent, [USER], False, tool_choice={"type": "any"})
    responses(agent, [USER], False, tool_choice="required")
    found = [(request.tool_choice, request.max_tokens, request.temperature) for request in agent.requests[3:]]
    assert found == [("none", 3, None), ("required", 64, None), ("required", None, None)]


@every_api
def test_a_client_that_takes_one_call_at_a_time_gets_the_first(agent, api):
    choice = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    agent.script.append(reply(calls=CALLS))
    api(agent, history := [USER], False, **(choice if api is messages else {"parallel_tool_calls": False}))
    api(agent, history, False)
    assert agent.requests[-1].messages[2:] == as_messages("Sunny.", "", CALLS[:1])


@streamed_or_not
@pytest.mark.parametrize(
    "api, phrase, code",
    [
        (chat, "maximum context length is 512 tokens", "context_length_exceeded"),
        (responses, "exceeds the context window", "context_length_exceeded"),
        (messages, "prompt is too long: 600 tokens > 512 maximum", None),
    ],
)
def test_a_full_context_and_a_refusal_are_the_apis_own_errors(agent, api, phrase, code, stream):
    import anthropic
    import openai

    error = anthropic.BadRequestError if api is messages else openai.BadRequestError
    agent.script += [ContextFull(600, 512), RefusedRequest("temperature", "Not that one.")]
    with pytest.raises(error, match=phrase) as full:
        api(agent, [USER], stream)
    with pytest.raises(error, match="temperature: Not that one") as refused:
        api(agent, [USER], stream)
    assert len(agent.requests) == 2
    if api is messages:
        assert full.value.body["error"]["type"] == refused.value.body["error"]["type"] == "invalid_request_error"
    else:
        assert (full.value.code, refused.value.param) == (code, "temperature")


def test_a_previous_response_brings_its_conversation_but_not_its_instructions(agent, episode, http):
    import openai

    create = agent.openai.responses.create
    agent.script.append(reply(TEXT, THOUGHT, CALLS))
    first = create(model="m", instructions="Old.", input=USER["content"])
    outputs = [{"type": "function_call_output", "call_id": call.id, "output": "Rain."} for call in CALLS]
    second = create(model="m", instructions=SYSTEM["content"], input=outputs, previous_response_id=first.id)
    unstored = create(model="m", input="More.", previous_response_id=second.id, store=False)
    create(model="m", input=outputs, previous_response_id=first.id)
    said = [USER, *as_messages(TEXT, THOUGHT, CALLS)]
    longer = [*said, *as_messages("Sunny.", "", []), {"role": "user", "content": "More."}]
    assert [request.messages for request in agent.requests[1:]] == [[SYSTEM, *said], longer, said]
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        create(model="m", input="More.", previous_response_id=unstored.id)
    with episode(None) as other, pytest.raises(openai.BadRequestError, match="previous_response_id"):
        agent.openai.with_options(api_key=other.api_key).responses.create(model="m", previous_response_id=first.id)


def test_output_items_may_come_back_as_references_without_their_text_or_between_their_results(agent):
    agent.script += [reply(TEXT, THOUGHT, CALLS)]
    thought, text, *calls = agent.openai.responses.create(model="m", input=[USER]).output
    outputs = [{"type": "function_call_output", "call_id": call.id, "output": "Rain."} for call in CALLS]
    for items in (
        [*({"type": "item_reference", "id": item.id} for item in (thought, text, *calls)), *outputs],
        [
            {"type": "reasoning", "id": thought.id, "summary": []},
            {"role": "assistant", "content": TEXT},
            *calls,
            *outputs,
        ],
        [thought, text, calls[0], outputs[0], calls[1], outputs[1]],
    ):
        agent.openai.responses.create(model="m", input=[USER, *items])
        assert agent.requests[-1].messages == [USER, *as_messages(TEXT, THOUGHT, CALLS)]


def test_calls_of_separate_responses_stay_separate_turns(agent):
    agent.script += [reply("", "", CALLS[:1]), reply("", "", CALLS[1:])]
    history = [USER]
    for _ in range(3):
        responses(agent, history, False)
    assert agent.requests[-1].messages[2:] == as_messages("", "", CALLS[:1]) + as_messages("", "", CALLS[1:])


def test_thinking_is_shown_only_to_a_client_that_asks_for_it(agent):
    agent.script += [reply(reasoning=THOUGHT)] * 2
    for asked in ({}, {"thinking": {"type": "disabled"}}):
        message = agent.anthropic.messages.create(model="m", max_tokens=9, messages=[USER], **asked)
        assert [block.text for block in message.content] == ["Sunny."]


def test_a_coding_harnesss_blocks_and_hints_are_read(agent):
    def text(value):
        return {"type": "text", "text": value, "cache_control": {"type": "ephemeral"}}

    use = {"type": "tool_use", "id": "call_1", "name": "weather", "input": CALLS[0].arguments}
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": [text("Rain.")], "is_error": True}
    turns = [("user", [text("Weather?")]), ("assistant", "So."), ("assistant", [use])]
    agent.anthropic.beta.messages.create(
        model="any-name",
        max_tokens=9,
        system=[text("x-anthropic-billing-header: 123"), text("One."), text("Two.")],
        messages=[{"role": r, "content": c} for r, c in [*turns, ("user", [result, text("Go"), text("on.")])]],
        metadata={"user_id": "u"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    system, last = {"role": "system", "content": "One.\nTwo."}, {"role": "user", "content": "Go\non."}
    assert agent.requests[0].messages == [system, USER, *as_messages("So.", "", CALLS[:1]), last]


def test_the_models_are_listed_and_tokens_are_counted(agent):
    for client in (agent.openai, agent.anthropic):
        assert [model.id for model in client.models.list()] == ["policy"] == [client.models.retrieve("policy").id]
    tools = [{"name": "weather", "input_schema": PARAMETERS}]
    assert (
        agent.anthropic.messages.count_tokens(model="m", system="S", messages=[USER], tools=tools).input_tokens == 201
    )


def test_the_asynchronous_clients_take_the_same_address(agent):
    import anthropic
    import openai

    async def main():
        async with openai.AsyncOpenAI(**agent.address) as one, anthropic.AsyncAnthropic(**agent.address) as other:
            chunks = await one.chat.completions.create(model="m", messages=[USER], stream=True)
            async with other.messages.stream(model="m", max_tokens=9, messages=[USER]) as stream:
                return [
                    "".join([chunk.choices[0].delta.content or "" async for chunk in chunks]),
                    (await one.responses.create(model="m", input="Weather?")).output_text,
                    "".join([text async for text in stream.text_stream]),
                ]

    assert asyncio.run(main()) == ["Sunny."] * 3


@pytest.mark.slow
@streamed_or_not
@pytest.mark.parametrize("kind", ["chat", "responses", "messages"])
def test_pydantic_ai_runs_its_tool_loop(agent, kind, stream):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    def weather(city: str) -> str:
        """Looks outside."""
        return "Rain."

    async def ignore(context, events):
        async for _ in events:
            pass

    if kind == "messages":
        thinking = {"anthropic_thinking": {"type": "enabled", "budget_tokens": 1024}}
        model = AnthropicModel("policy", provider=AnthropicProvider(**agent.address), settings=thinking)
    else:
        model_class = OpenAIChatModel if kind == "chat" else OpenAIResponsesModel
        model = model_class("policy", provider=OpenAIProvider(**agent.address))
    agent.script.append(reply(TEXT, THOUGHT, CALLS))
    framework = Agent(model, instructions=SYSTEM["content"], tools=[weather])
    result = asyncio.run(framework.run(USER["content"], event_stream_handler=ignore if stream else None))
    assert result.output == "Sunny."
    assert agent.requests[1].messages == [SYSTEM, USER, *as_messages(TEXT, THOUGHT, CALLS)]
