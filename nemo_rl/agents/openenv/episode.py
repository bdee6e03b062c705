"""The model and an OpenEnv server take turns, until the server is done or the model has no turn left."""

import json
import re
import zlib
from collections.abc import Callable
from typing import Any

import httpx

from nemo_rl.agents.endpoint.server import Endpoint
from nemo_rl.agents.openenv.connection import CERTIFICATES, OpenEnvSession
from nemo_rl.agents.openenv.mapping import Actions, observation_text, require_answered, tool_schemas
from nemo_rl.agents.task import Task
from nemo_rl.data.generated import seed_prompt
from nemo_rl.environments.attempt import ToolCall

Action = Callable[[str | ToolCall, dict[str, Any]], dict[str, Any] | None]


async def play(
    task: Task,
    endpoint: Endpoint,
    url: str,
    reset: dict[str, Any] | None = None,
    step_timeout_s: float = 60,
    max_wait_s: float = 180,
    action: Action | None = None,
    observation: Callable[[dict[str, Any]], str] = observation_text,
) -> float:
    """Returns the sum of the steps' rewards."""
    if not all(map(callable, filter(None, [action, observation]))):
        raise TypeError("action and observation are functions. Call play with them from an agent of your own")
    session = OpenEnvSession(url, step_timeout_s)
    async with (
        session.opened(_reset_arguments(task, reset or {}), max_wait_s) as result,
        httpx.AsyncClient(timeout=None, verify=CERTIFICATES, trust_env=False) as client,
    ):
        actions = Actions(session.action_schema)
        tools = task.tools
        if actions.are_mcp:
            tools = tool_schemas((await session.step({"type": "list_tools"})).observation)
        instruction = "" if action or tools else actions.instruction
        messages = _opening(task, observation(result.observation), instruction)
        total = 0.0
        for turn in range(task.max_calls):
            if not (response := await _respond(client, endpoint, messages, tools, may_be_full=turn > 0)):
                break
            messages.append(response)
            for move, reply in _moves(response):
                try:
                    chosen = (action or actions.of)(move, result.observation)
                except ValueError as mistake:
                    messages.append(reply | {"content": f"Error: {mistake}"})
                    continue
                if chosen is None:
                    return total
                result = await session.step(chosen)
                require_answered(result.observation)
                total += result.reward or 0
                if result.done:
                    return total
                messages.append(reply | {"content": observation(result.observation)})
        return total


def _reset_arguments(task: Task, of_recipe: dict[str, Any]) -> dict[str, Any]:
    """A row without a seed gets one from its content, since a group's episodes must start alike."""
    own, seed = task.row.get("reset") or {}, task.row.get("seed")
    own = json.loads(own) if isinstance(own, str) else own  # as in a CSV
    if not isinstance(own, dict):
        raise ValueError(f"the row's reset is {own!r:.80}, not an object of arguments")
    given = {name: value for name, value in own.items() if value is not None}  # Parquet pads objects with nulls
    if seed in (None, ""):
        return {"seed": zlib.crc32(repr(sorted(task.row.items())).encode()) >> 1} | of_recipe | given
    if not re.fullmatch(r"\d+(\.0)?", written := str(seed).strip()):
        raise ValueError(f"the row's seed is {seed!r:.80}, not a whole number")
    return of_recipe | {"seed": int(written.removesuffix(".0"))} | given


def _opening(task: Task, first_observation: str, instruction: str) -> list[dict[str, Any]]:
    """The observation joins the row's last user message, as some templates refuse two in a row."""
    *earlier, last = task.messages
    if last["role"] != "user":
        earlier, last = task.messages, {"role": "user", "content": ""}
    prompt = last["content"].replace(seed_prompt(task.row.get("seed")), "")
    if content := "\n\n".join(filter(str.strip, [prompt, first_observation, instruction])):
        return [*earlier, last | {"content": content}]
    if not earlier:
        raise ValueError("the first observation is empty, and the row has no prompt. Give the data set a prompt")
    return list(earlier)


def _moves(response: dict[str, Any]) -> list[tuple[str | ToolCall, dict[str, Any]]]:
    """Each tool call, or else the text, with the start of the message that answers it."""
    moves: list[tuple[str | ToolCall, dict[str, Any]]] = []
    for call in response.get("tool_calls") or ():
        move = ToolCall(call["function"]["name"], json.loads(call["function"]["arguments"]))
        moves.append((move, {"role": "tool", "tool_call_id": call["id"]}))
    return moves or [(response["content"] or "", {"role": "user"})]


async def _respond(
    client: httpx.AsyncClient, endpoint: Endpoint, messages: list[dict[str, Any]], tools: list[Any], may_be_full: bool
) -> dict[str, Any] | None:
    """The model's next message, or None if the context is full."""
    body = {"model": endpoint.model, "messages": messages} | ({"tools": tools} if tools else {})
    headers = {"Authorization": f"Bearer {endpoint.api_key}"}
    answer = await client.post(f"{endpoint.base_url}/chat/completions", json=body, headers=headers)
    if answer.is_success:
        return dict(answer.json()["choices"][0]["message"])
    error = answer.json()["error"]
    if may_be_full and error.get("code") == "context_length_exceeded":
        return None
    raise ValueError(f"the policy refused the conversation: {error['message']}")
