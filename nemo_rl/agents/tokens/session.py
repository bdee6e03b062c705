"""One agent's episode: each call becomes exact tokens, and all of them one trajectory. See docs/agent-tokens.md."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace

import numpy as np

from nemo_rl.agents.chat import ChatRequest, ChatResponse, ChatToolCall, ContextFull, RefusedRequest
from nemo_rl.agents.tokens.calls import AnsweredCall, Calls
from nemo_rl.agents.tokens.contexts import Context, context_of
from nemo_rl.agents.tokens.replies import cut_at_stop, logged_messages, tool_counts, without_prefill
from nemo_rl.agents.tokens.seeds import Draw, Seeds
from nemo_rl.agents.tokens.settings import SessionSettings
from nemo_rl.agents.tokens.template import Template, refusing
from nemo_rl.agents.tokens.tree import Node, Prefix, TokenTree
from nemo_rl.data.dialects import CLOSE
from nemo_rl.environments.responses import ResponseParser
from nemo_rl.errors import RunError
from nemo_rl.records.reasoning import opening_of, response_text
from nemo_rl.records.sampling import Completion, Request
from nemo_rl.records.trajectory import Trajectory

_COUNTS = ("refused_calls", "overridden_calls", "unused_responses")


class TokenSession:
    """The `Session` of one episode. All episodes share the template and the parser."""

    def __init__(
        self,
        template: Template,
        parser: ResponseParser,
        settings: SessionSettings,
        seed: int,
        engine: Callable[[Request], Awaitable[Completion]],
    ) -> None:
        self._template = template
        self._parser = parser
        self._settings = settings
        self._engine = engine
        self._tree = TokenTree()
        self._calls = Calls()
        self._seeds = Seeds(seed)
        self._counts = Counter(dict.fromkeys(_COUNTS, 0))
        self._is_out_of_room = False

    def count_tokens(self, request: ChatRequest) -> int:
        return len(context_of(request, self._calls, self._tree, self._template, self._settings).tokens)

    async def complete(self, request: ChatRequest) -> ChatResponse:
        settings = self._settings
        try:
            is_overridden = settings.is_overridden(request)
            context, prefix = self._admit(request)
        except (RefusedRequest, ContextFull):
            self._counts["refused_calls"] += 1
            raise
        self._counts["overridden_calls"] += is_overridden
        room = min(settings.max_new_tokens, settings.max_total_tokens - len(context.tokens))
        strings = (*settings.stop_strings, *request.stop) if request.stop else None
        draw = self._seeds.draw(context.tokens, request.is_retry)
        asked = Request(context.tokens, draw.seed, min(room, request.max_tokens or room), settings.sampling, strings)
        try:
            with self._calls.in_flight(context.parent, context.added, request.tools):
                completion = await self._engine(asked)
        except BaseException:
            draw.is_lost = True
            self._counts["unused_responses"] += 1
            raise
        if (largest := completion.tokens.max()) >= (size := self._template.tokenizer.size):
            raise RunError(
                f"The engine sampled token {largest} for {settings.section}, and the tokenizer has only {size}.\n"
                "  A sound model gives its padding no weight. Check the tokenizer, or lower policy.generation.top_p."
            )
        call = self._call(request, context, self._tree.add_response(prefix, completion, context.reason), draw)
        self._calls.add(call)
        return call.response

    def trajectory(self, group: int) -> Trajectory | None:
        """Ends the session. The result has no reward, and is None if the agent got no response."""
        tokens, answered = self._tree, self._calls.answered
        del self._tree, self._calls  # the traceback of a stopped agent holds the session until a garbage collection
        if not (used := [call for call in answered if call.draw.is_used]):
            return None
        tree = tokens.trajectory([call.turn.node for call in used], group)
        counts = tool_counts(used)
        counts.update(self._counts, calls=len(used), branches=len(tree.branches))
        counts["unused_responses"] += len(answered) - len(used)
        return replace(
            tree,
            finish_reason="length" if self._is_out_of_room else used[-1].response.finish_reason,
            text="\n".join(call.text for call in used),
            counts=counts,
            messages=logged_messages(used),
        )

    def _admit(self, request: ChatRequest) -> tuple[Context, Prefix]:
        settings, tree = self._settings, self._tree
        if request.tools and request.tool_choice != "none":
            with refusing("tools"):
                self._parser.require_calls()
        context = context_of(request, self._calls, self._tree, self._template, settings)
        self._is_out_of_room = True
        if len(context.tokens) >= settings.max_total_tokens:
            raise ContextFull(len(context.tokens), settings.max_total_tokens)
        shared = tree.longest_prefix(context.tokens, context.reused or tree.root)
        if (size := tree.size + len(context.tokens) - shared.length) >= settings.max_episode_tokens:
            limit = f"{settings.section}.max_episode_tokens = {settings.max_episode_tokens}"
            raise RefusedRequest("messages", f"With these, the episode has {size} tokens, and its limit is {limit}.")
        self._is_out_of_room = False
        parent = context.parent
        if parent and not context.reason and shared.length < parent.turn.node.end:
            ending = "stop string" if parent.response.stop_string else "stop token"
            context = replace(context, reason=f"the template does not repeat the reply's {ending}")
        if parent:
            parent.draw.is_continued = True
        return context, tree.add_context(context.tokens, shared, context.reason)

    def _call(self, request: ChatRequest, context: Context, node: Node, draw: Draw) -> AnsweredCall:
        assert node.sampled
        hf, opening = self._template.tokenizer.hf, context.opening
        cut = cut_at_stop(self._template, node.tokens, request.stop)
        text = opening_of(hf, context.tokens[: len(context.tokens) - len(opening)])
        text += response_text(hf, np.concatenate([opening, node.tokens[: cut.tokens]])) + cut.rest
        parsed = self._parser.parse_text(text, [] if request.tool_choice == "none" else request.tools)
        response = ChatResponse(
            without_prefill(parsed.content, context.prefill),
            parsed.reasoning,
            [
                ChatToolCall(f"call_{draw.seed:016x}{number}", call.name, call.arguments)
                for number, call in enumerate(parsed.tool_calls)
            ],
            node.sampled.finish_reason,
            len(context.tokens),
            len(node.tokens),
            cut.stop_string,
        )
        parent = context.parent
        return AnsweredCall(
            parent=parent,
            tools=parent.tools if parent else request.tools,
            added=[*context.added, response.as_message(context.prefill)],
            response=response,
            text=text,
            malformed_calls=parsed.malformed_calls,
            turn=Prefix(node, cut.tokens),
            rest=cut.rest,
            has_reasoning=bool(parsed.reasoning or CLOSE in text or (parent and parent.has_reasoning)),
            reason=context.reason,
            draw=draw,
        )
