"""Agents written with the real SDKs. Each uses a tool for a few turns, and then branches.

As a script, this is the Anthropic agent as a command.
"""

import asyncio
import json
import os
import sys
import zlib
from pathlib import Path

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TURNS = 3


def coin(value):
    return zlib.crc32(ascii(value).encode()) / 2**32


def add(a: int, b: int) -> int:
    return a + b


async def chat_completions(task, endpoint):
    from openai import AsyncOpenAI

    tools = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]
    async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:

        async def ask(messages):
            reply = await client.chat.completions.create(model=endpoint.model, messages=messages, tools=tools)
            return reply.choices[0].message

        messages = list(task.messages)
        for _ in range(TURNS):
            messages.append(reply := await ask(messages))
            results = [(call.id, add(**json.loads(call.function.arguments))) for call in reply.tool_calls or ()]
            told = [{"role": "tool", "tool_call_id": own, "content": str(result)} for own, result in results]
            messages += told or [{"role": "user", "content": "More."}]
        helpers = await asyncio.gather(*(ask([{"role": "user", "content": f"Help with {part}."}]) for part in "ab"))
    return coin([(own.content, len(own.tool_calls or ())) for own in (reply, *helpers)])


def responses(task, endpoint):
    from openai import OpenAI

    settings = {"model": endpoint.model, "tools": [{"type": "function", "name": "add", "parameters": PARAMETERS}]}
    with OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        first = client.responses.create(input=task.prompt, **settings)
        calls = [item for item in first.output if item.type == "function_call"]
        told = [{"type": "function_call_output", "call_id": call.call_id, "output": "2"} for call in calls]
        endings = [
            client.responses.create(
                input=[*told, {"role": "user", "content": text}], previous_response_id=first.id, **settings
            )
            for text in ("Sure?", "Why?")
        ]
    return coin([own.output_text for own in endings])


def messages(task, endpoint):
    from anthropic import Anthropic

    with Anthropic(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        return _converse(client, endpoint.model, task.prompt)


def _converse(client, model, prompt):
    settings = {"model": model, "max_tokens": 4, "tools": [{"name": "add", "input_schema": PARAMETERS}]}
    history = [{"role": "user", "content": prompt}]
    for _ in range(TURNS):
        with client.messages.stream(messages=history, **settings) as stream:
            blocks = stream.get_final_message().content
        uses = [block for block in blocks if block.type == "tool_use"]
        told = [{"type": "tool_result", "tool_use_id": use.id, "content": str(add(**use.input))} for use in uses]
        history += [{"role": "assistant", "content": blocks}, {"role": "user", "content": told or "More."}]
    compacted = client.messages.create(messages=[{"role": "user", "content": f"{prompt} In short."}], **settings)
    return coin([block.model_dump(exclude={"id"}) for block in compacted.content])


async def framework(task, endpoint):
    from pydantic_ai import Agent, UnexpectedModelBehavior, UsageLimitExceeded, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=endpoint.base_url, api_key=endpoint.api_key)
    agent = Agent(OpenAIChatModel(endpoint.model, provider=provider), tools=[add])
    outputs = []
    for prompt in (task.prompt, f"{task.prompt} Be brief."):
        try:
            outputs.append((await agent.run(prompt, usage_limits=UsageLimits(request_limit=2))).output)
        except (UsageLimitExceeded, UnexpectedModelBehavior) as error:  # it kept calling tools, or said nothing
            outputs.append(type(error).__name__)
    return coin(outputs)


if __name__ == "__main__":
    import anthropic

    reward = _converse(anthropic.Anthropic(), os.environ["ANTHROPIC_MODEL"], sys.stdin.read())
    Path(os.environ["NEMO_RL_REWARD_FILE"]).write_text(str(reward))
