"""Agents for the shipped recipes, and examples of a user's own."""

import json
from typing import Any

from openai import AsyncOpenAI, BadRequestError, OpenAI

from nemo_rl.agents.endpoint.server import Endpoint
from nemo_rl.agents.task import Task
from nemo_rl.environments.calculator import calculate

_SHARED = OpenAI(api_key="unused")  # making a client takes longer than a tiny model's whole episode
_EXPRESSION = {"type": "string", "description": "Numbers, parentheses and + - * / // % **, such as (12.5 + 7) * 3."}
_CALCULATOR: Any = {
    "type": "function",
    "function": {
        "name": "calculate",
        "description": "Works out an arithmetic expression exactly.",
        "parameters": {"type": "object", "properties": {"expression": _EXPRESSION}, "required": ["expression"]},
    },
}


def ask_twice(task: Task, endpoint: Endpoint) -> dict[str, float]:
    """A wrong answer gets a `?` and a second try, which earns less."""
    chat = _SHARED.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key).chat.completions
    messages: list[Any] = task.messages
    first = chat.create(model=endpoint.model, messages=messages).choices[0].message
    if first.content == task.gold:
        return {"correct": 1}
    messages += [first, {"role": "user", "content": "?"}]
    second = chat.create(model=endpoint.model, messages=messages).choices[0].message
    return {"correct": 0, "second_try": 0.25 * (second.content == task.gold)}


async def use_the_calculator(task: Task, endpoint: Endpoint) -> None:
    """A tool loop. It returns no reward, so the environment's rewards score the last response."""
    messages: list[Any] = task.messages
    async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        for _ in range(task.max_calls):
            try:
                reply = await client.chat.completions.create(
                    model=endpoint.model, messages=messages, tools=[_CALCULATOR]
                )
            except BadRequestError as error:
                if error.code == "context_length_exceeded":
                    return
                raise
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                return
            messages += [{"role": "tool", "tool_call_id": c.id, "content": _result(c)} for c in message.tool_calls]


def _result(call: Any) -> str:
    expression = json.loads(call.function.arguments).get("expression")
    if call.function.name != "calculate" or not isinstance(expression, str):
        return "Error: the only tool is calculate, which takes an expression as text."
    try:
        return calculate(expression)
    except ValueError as error:
        return f"Error: {error}"
