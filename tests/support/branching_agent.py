"""Agents whose calls do not form one chat."""

import contextlib

from openai import APITimeoutError, OpenAI

from tests.support.agents import call


def agent(task, endpoint):
    """It branches in several ways, and sometimes fails before its first call."""
    if task.gold == "c":
        raise OSError("no sandbox")
    first = call(endpoint, task.prompt)
    second = call(endpoint, task.prompt, first, "abcdabcdabcd")
    call(endpoint, task.prompt, first, "abcdabcdabdd")
    call(endpoint, task.prompt, first + "c", "d")
    call(endpoint, "?" + task.prompt)
    return sum(map(ord, first + second)) % 7


def impatient(task, endpoint):
    """It hangs up on a long response as its last act, so the refit follows the abort at once."""
    with OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, max_retries=0) as client:
        reply = client.chat.completions.create(model=endpoint.model, messages=task.messages, max_tokens=3)
        with contextlib.suppress(APITimeoutError):
            client.chat.completions.create(model=endpoint.model, messages=task.messages, timeout=0.1)
    return sum(map(ord, reply.choices[0].message.content or "")) % 2
