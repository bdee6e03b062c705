"""Conversations and pairs become samples, in which only what the model itself would write is trained."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter

import numpy as np

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.data import DataConfig
from nemo_rl.data.chats import Message, Schemas
from nemo_rl.data.conversations import Conversation, OfflineRow, Pair
from nemo_rl.data.dataset import Example
from nemo_rl.data.dialects import ASKING, OPEN, QUESTION
from nemo_rl.data.tokenizer import PASSTHROUGH, Tokenizer
from nemo_rl.data.turns import Turn, Turns
from nemo_rl.records.trajectory import Sample, Tokens

MARKS = "\u27e6", "\u27e7"  # around trained tokens
_KEY = "policy.tokenizer.chat_template"
_UNTRAINED = -1
_SHORTEST_MARKUP = 8  # a prompt may well end with a shorter generation prompt, such as "="


@dataclass
class _Sequence:
    """Turns of which each one's context starts with the one before it."""

    prompt: Tokens
    text: str = ""  # of the prompt and the response so far
    end: int | None = None  # of the last turn, and not yet in the response
    response: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)

    def add_context(self, tokens: list[int]) -> None:
        """The last turn's end is the first label, even where history shows another token in its place."""
        self.response += tokens
        self.labels += [_UNTRAINED if self.end is None else self.end, *[_UNTRAINED] * (len(tokens) - 1)]

    def add_turn(self, turn: Turn, tokens: list[int]) -> None:
        self.response += tokens
        self.labels += tokens
        self.text = turn.context + turn.text
        self.end = turn.end

    def sample(self) -> Sample:
        end = [] if self.end is None else [self.end]
        response, labels = np.array(self.response + end, np.int32), np.array(self.labels + end, np.int32)
        mask = labels != _UNTRAINED
        labels = np.where(mask, labels, response)
        return Sample(self.prompt, response, mask, labels=None if (labels == response).all() else labels)


class Encoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_tokens: Sequence[int],
        data: DataConfig,
        only_unmask_final: bool = False,
        whole: bool = False,
    ) -> None:
        """With `whole`, a pair is tokenised for a reward model, which scores the last token of each conversation."""
        self._tokenizer = tokenizer
        self._turns = Turns(tokenizer, stop_tokens, data)
        self._only_unmask_final = only_unmask_final
        self._whole = whole

    def encode(self, row: OfflineRow) -> list[Sample]:
        """A conversation's sequences, or a pair's chosen and rejected, which hold the very same prompt.

        A row that is longer than the tokenizer's limit may be cut short, at a length that is still too long.
        """
        if not isinstance(row, Pair):
            return self._sequences(row, row.trained[-1:] if self._only_unmask_final else row.trained)
        if self._whole:
            return self._scored(row)
        sides = [self._sequences(side, side.trained) for side in (row.chosen, row.rejected)]
        if any(len(side) > 1 or not np.array_equal(side[0].prompt, sides[0][0].prompt) for side in sides):
            cause = f"With it, the responses of {row.place} are not one sequence each after the same prompt."
            raise refuse(_KEY, cause, "Move all turns but the last into the prompt.")
        (chosen,), (rejected,) = sides
        return [chosen, replace(rejected, prompt=chosen.prompt)]

    def whole(self, messages: list[Message], tools: Schemas | None = None, place: str = "a conversation") -> Tokens:
        """The tokens that a reward model reads."""
        return self._tokenizer.tokens_of(self._turns.whole(Conversation(messages, (), tools, place)), place)

    def require_fit(self, rows: Iterable[OfflineRow]) -> None:
        """Refuses a chat template that fails on one of the rows, or silently leaves out a part of it."""
        for row in rows:
            self.encode(row)
            own = row.chosen if isinstance(row, Pair) else row
            self._require_known_tokens(own)
            if not own.is_plain_text:
                self._require_no_template_in(own)
                prompt = self._turns.dialect.adapted(own.prompt)
                self._tokenizer.require_shown([Example(prompt, None, {}, own.place, "", own.tools)])

    def _require_known_tokens(self, conversation: Conversation) -> None:
        hf = self._tokenizer.hf
        unknown = getattr(hf.backend_tokenizer.model, "unk_token", None) if hf.is_fast else hf.unk_token
        pieces = hf.tokenize(conversation.gold[:1000])
        if 2 * pieces.count(unknown) > len(pieces):
            cause = f"It has no tokens for most of the response of {conversation.place}, and writes {unknown} instead."
            remedy = (
                "Use a model that knows this text. With random weights, set this to bytes and "
                "policy.hf_config_overrides.vocab_size to 264."
            )
            raise refuse("policy.tokenizer.name", cause, remedy)

    def _require_no_template_in(self, conversation: Conversation) -> None:
        def closed(text: str) -> str:
            return text.strip().removesuffix(OPEN).rstrip()

        ending = closed(self._turns.dialect.tried([ASKING], add_generation_prompt=True).rpartition(QUESTION)[2])
        if len(ending) >= _SHORTEST_MARKUP and closed(conversation.prompt[-1]["content"]).endswith(ending):
            cause = f"The prompt of {conversation.place} already ends with {ending!r:.80}, which it would add again."
            raise refuse(_KEY, cause, f"Give the messages without the template's text, or set this to {PASSTHROUGH}.")

    def marked(self, sample: Sample) -> str:
        """The sample as text, with the trained tokens between `MARKS`."""
        tokens = [(token, False) for token in sample.prompt.tolist()]
        labels = sample.response if sample.labels is None else sample.labels
        for token, label, is_trained in zip(sample.response.tolist(), labels.tolist(), sample.loss_mask, strict=True):
            tokens += [(label, True)] * bool(is_trained) + [(token, False)] * bool(not is_trained or label != token)
        runs = ((is_trained, [token for token, _ in run]) for is_trained, run in groupby(tokens, itemgetter(1)))
        texts = ((is_trained, str(self._tokenizer.hf.decode(run))) for is_trained, run in runs)
        return "".join(text.join(MARKS) if is_trained else text for is_trained, text in texts)

    def _sequences(self, conversation: Conversation, indices: Sequence[int]) -> list[Sample]:
        sequences, place, limit = list[_Sequence](), conversation.place, self._tokenizer.longest_prompt
        for turn in self._turns.of(conversation, indices):
            sequence = next((own for own in reversed(sequences) if turn.context.startswith(own.text)), None)
            if sequence and (between := self._after(sequence.text, turn.context[len(sequence.text) :], place)):
                sequence.add_context(between)
            else:
                sequences.append(sequence := _Sequence(self._tokenizer.tokens_of(turn.context, place)))
            sequence.add_turn(turn, self._after(turn.context, turn.text, place))
            if limit and len(sequence.prompt) + len(sequence.response) > 2 * limit:
                break
        return [sequence.sample() for sequence in sequences]

    def _after(self, before: str, text: str, place: str) -> list[int]:
        """The tokens of `text` where it follows `before`, whose own tokens stay as inference has them.

        Alone, a text may get a leading space from the tokenizer. Together, a token may span the join.
        """
        if not text:
            return []
        for lead in (before[-64:], "\n"):
            own, both = (self._tokenizer.tokens_of(part, place, may_be_empty=True) for part in (lead, lead + text))
            if np.array_equal(both[: len(own)], own):
                return list(both[len(own) :].tolist())
        return list(self._tokenizer.tokens_of(text, place).tolist())

    def _scored(self, pair: Pair) -> list[Sample]:
        texts = [self._turns.whole(side) for side in (pair.chosen, pair.rejected)]
        chosen, rejected = (self._tokenizer.tokens_of(text, pair.place) for text in texts)
        most = min(len(chosen), len(rejected)) - 1
        shared = int(np.argmax(np.append(chosen[:most] != rejected[:most], True)))
        if texts[0] == texts[1] or not shared:
            cause = f"It renders the two sides of {pair.place} {'the same' if shared else 'without a common start'}."
            raise refuse(_KEY, cause, "Correct the template, or that row.")
        prompt = chosen[:shared]
        return [Sample(prompt, own[shared:], np.arange(shared, len(own)) == len(own) - 1) for own in (chosen, rejected)]
