"""A request's tokens: those of the call that it continues, as they were sampled, and then the new messages'."""

from dataclasses import dataclass

import numpy as np

from nemo_rl.agents.chat import ChatRequest, RefusedRequest
from nemo_rl.agents.tokens.calls import AGAIN, AnsweredCall, Calls
from nemo_rl.agents.tokens.settings import SessionSettings
from nemo_rl.agents.tokens.template import Template
from nemo_rl.agents.tokens.tree import Prefix, TokenTree
from nemo_rl.data.chats import Message
from nemo_rl.records.trajectory import Tokens

_NOTHING = np.zeros(0, np.int32)


@dataclass(frozen=True, eq=False)
class Context:
    tokens: Tokens
    opening: Tokens  # the last of `tokens`, where a prefill or a forced tool begins the reply for the model
    prefill: str
    parent: AnsweredCall | None
    added: list[Message]  # after the parent's reply
    reused: Prefix | None  # None if all messages were rendered
    reason: str  # why it does not simply go on from the last call; empty if it does


def context_of(
    request: ChatRequest, calls: Calls, tree: TokenTree, template: Template, settings: SessionSettings
) -> Context:
    messages, tools, limit = request.messages, request.tools, settings.max_total_tokens
    prefill = ""
    if messages and messages[-1]["role"] == "assistant":
        if messages[-1].get("tool_calls"):
            raise RefusedRequest("messages", "The last message calls a tool. Add its result.")
        if messages[-1].get("reasoning_content"):
            raise RefusedRequest("messages", "The last message has reasoning, and only text can be continued.")
        messages, prefill = messages[:-1], messages[-1]["content"]
    if not messages:
        raise RefusedRequest("messages", "There is no message to answer.")
    parent = calls.continued_by(messages, tools)
    known = parent.length if parent else 0
    reason, reused, text = calls.divergence(parent, messages[known:], tools), None, None
    if reason == AGAIN and (prefill or request.is_retry):
        reason = "an assistant prefill" if prefill else ""
    if parent and not settings.keeps_reasoning and template.rewrites(parent, messages):
        reason = reason or "the template rewrites earlier turns"
    elif parent and (text := template.after(parent, messages)) is None:
        reason = reason or "the template puts the new messages among earlier ones"
    if parent and text is not None:
        reused, path, new = parent.turn, tree.path(parent.turn), template.tokens(parent.rest + text, limit)
        has_ended_its_turn = path[-1] in template.control_tokens and new[:1].tolist() == [path[-1]]
        tokens = np.concatenate([path, new[int(has_ended_its_turn) :]])
    else:
        tokens = template.whole(messages, tools, limit)
    if len(opening := _opening(request, prefill, template, limit)):
        tokens = np.concatenate([tokens, opening])
    return Context(tokens, opening, prefill, parent, messages[known:], reused, reason)


def _opening(request: ChatRequest, prefill: str, template: Template, limit: int) -> Tokens:
    """These tokens are context, so what the model samples after them has its true log-probability."""
    if request.tool_choice not in ("required", "function"):
        return template.opening_of_answer(prefill, limit) if prefill else _NOTHING
    if prefill or not request.tools:
        raise RefusedRequest(
            "tool_choice", "A forced call needs tools, and a last message that is not the assistant's."
        )
    return template.opening_of_call(request.forced_tool)
