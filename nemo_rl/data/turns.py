"""An assistant's turn as inference would have it: the context that the model is given, and the text that it writes.

A template may rewrite earlier turns, so each turn's context is rendered on its own, with the generation prompt.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.config.schema.data import DataConfig
from nemo_rl.data.chats import Message, Schemas
from nemo_rl.data.conversations import REASONING, Conversation
from nemo_rl.data.dialects import ANSWER, ANSWERING, ASKING, CALLING, CLOSE, OPEN, QUESTION, Dialect
from nemo_rl.data.tokenizer import Tokenizer

_MARK = "THE-TURN-FOLLOWS"


@dataclass(frozen=True)
class Turn:
    context: str
    text: str
    end: int | None  # the token that follows the text, and stops generation


class Turns:
    def __init__(self, tokenizer: Tokenizer, stop_tokens: Sequence[int], data: DataConfig | None = None) -> None:
        self._tokenizer, hf = tokenizer, tokenizer.hf
        self.dialect = dialect = Dialect(tokenizer)
        self._stops = {text: token for token in stop_tokens if token < tokenizer.size and (text := hf.decode([token]))}
        self._added = tuple(token.content for token in hf.added_tokens_decoder.values())
        self._bos, self._add_bos = hf.bos_token or "", data.add_bos if data else None
        self._eos = hf.eos_token_id if hf.eos_token_id in stop_tokens else next(iter(stop_tokens), None)
        if data and not data.add_eos:
            self._eos = None

        # Some templates write the generation prompt whether or not it is asked for.
        asked = dialect.tried([ASKING], add_generation_prompt=True).rpartition(QUESTION)[2]
        answered = dialect.tried([ASKING, ANSWERING]).rpartition(ANSWER)[2]
        self._surplus = asked if asked == answered and not any(stop in asked for stop in self._stops) else ""

        # In GLM's templates, the token that opens the next message is the one that ends the turn.
        called = dialect.tried([ASKING, CALLING])
        result = dialect.tried([ASKING, CALLING, {"role": "tool", "content": "1"}]).removeprefix(called)
        follow_up = dialect.tried([ASKING, ANSWERING, ASKING]).rpartition(ANSWER)[2].removeprefix(answered)
        self._before_a_result, self._before_a_user = map(self._stop_that_opens, (result if called else "", follow_up))

    def _stop_that_opens(self, text: str) -> int | None:
        return next((token for stop, token in self._stops.items() if text.startswith(stop)), None)

    def of(self, conversation: Conversation, indices: Sequence[int]) -> Iterator[Turn]:
        if conversation.is_plain_text:
            yield Turn(self._plain(conversation.prompt), conversation.gold, self._eos)
            return
        messages, tools, place = self.dialect.adapted(conversation.messages), conversation.tools, conversation.place
        for index in indices:
            history, message = messages[:index], messages[index]
            context = self._tokenizer.render(history, tools, place)
            text = self._with_reasoning(context, self._text(context, history, message, tools, place), message, place)
            _require_shown(message, text, place)
            following = [own["role"] for own in messages[index + 1 : index + 2]]
            awaits_a_result = following == ["tool"] if following else "tool_calls" in message
            yield Turn(self._with_bos(context), *self._ended(text, awaits_a_result))

    def whole(self, conversation: Conversation) -> str:
        if conversation.is_plain_text:
            return self._plain(conversation.messages)
        messages = self.dialect.adapted(conversation.messages)
        return self._with_bos(self._tokenizer.render(messages, conversation.tools, conversation.place, False))

    def _plain(self, messages: list[Message]) -> str:
        bos = "" if self._add_bos is False else self._tokenizer.usual_bos
        return self._with_bos(bos + "".join(message["content"] for message in messages))

    def _with_bos(self, text: str) -> str:
        if self._add_bos is False and self._tokenizer.is_passthrough:
            return text.removeprefix(self._tokenizer.usual_bos)
        return self._bos + text.removeprefix(self._bos) if self._add_bos else text

    def _text(self, context: str, history: list[Message], message: Message, tools: Schemas | None, place: str) -> str:
        """What the template writes for the message as the last one, less what the generation prompt supplies."""

        def ending_with(before: list[Message], last: Message) -> str:
            return self._tokenizer.render([*before, last], tools, place, False).removesuffix(self._surplus)

        if (whole := ending_with(history, message)).startswith(context):
            return whole[len(context) :]
        # The message has changed the text of earlier ones, or it opens otherwise than the generation prompt does.
        marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + _MARK}]
        _, is_marked, tail = ending_with(marked, message).rpartition(_MARK)
        generation_prompt = self._tokenizer.render(marked, tools, place).rpartition(_MARK)[2]
        header = ending_with(marked, ANSWERING).rpartition(_MARK)[2].partition(ANSWER)[0]
        for opening in (generation_prompt, header):
            if is_marked and tail.startswith(opening):
                return tail[len(opening) :]
        if REASONING[0] in message:
            raise _no_place_for_reasoning(place)
        cause = f"Its generation prompt, {generation_prompt!r:.80}, does not lead to the turn of {place}: {tail!r:.80}."
        raise _refusal(cause, "Correct the template, or that row.")

    def _with_reasoning(self, context: str, text: str, message: Message, place: str) -> str:
        """Writes what the model thinks where the template does not, and closes a `<think>` that the prompt opens."""
        reasoning, prompt = message.get(REASONING[0], "").strip(), context.rstrip()
        if prompt.endswith(OPEN) and CLOSE not in text:
            gap = context[len(prompt) :]
            return f"{reasoning}{gap}{CLOSE}{gap * 2}{text}"
        if reasoning and self.dialect.strips_reasoning and CLOSE not in text and not prompt.endswith(CLOSE):
            return f"{OPEN}\n{reasoning}\n{CLOSE}\n\n{text}"
        if reasoning not in text:
            raise _no_place_for_reasoning(place)
        return text

    def _ended(self, text: str, awaits_a_result: bool) -> tuple[str, int | None]:
        trimmed = text.rstrip()
        for stop, token in self._stops.items():
            if trimmed.endswith(stop):
                return trimmed.removesuffix(stop), token
        if (end := self._before_a_result if awaits_a_result else self._before_a_user) is not None:
            return text, end
        return trimmed if trimmed.endswith(self._added) else text, self._eos


def _require_shown(message: Message, text: str, place: str) -> None:
    calls = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
    if any(text.count(name) < count for name, count in calls.items()):
        raise _refusal(f"It leaves out a tool call of {place}.", "Use a template that shows every call of a turn.")
    if message["content"].strip() not in text:
        raise _refusal(f"It leaves out or changes the assistant's text in {place}.", "Use a template that shows it.")


def _no_place_for_reasoning(place: str) -> RecipeError:
    remedy = (
        "If the model can think, turn that on in policy.tokenizer.chat_template_kwargs. Or move it into the content."
    )
    return _refusal(f"It has no place for the reasoning of {place}.", remedy)


def _refusal(cause: str, remedy: str) -> RecipeError:
    return refuse("policy.tokenizer.chat_template", cause, remedy)
