"""The training and validation prompts, tokenised and in order."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.data.examples import Example, Examples
from nemo_rl.data.order import MixEntry, epoch_order, fair_sample
from nemo_rl.records.trajectory import Tokens

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Prompt:
    example: Example
    tokens: Tokens
    serial: int  # its position in the stream, which seeds its responses and names its group


class PromptStream:
    """The prompts of all epochs. `take` runs on into the next epoch, so only the last call can return too few."""

    def __init__(
        self,
        examples: Sequence[Example],
        encode: Callable[[Example], Tokens],
        max_length: int,
        epochs: int = 1,
        shuffle_seed: int | None = None,
        mix: Sequence[MixEntry] = (),
    ) -> None:
        self._position = 0
        self.dropped = 0
        self._examples, self._encode, self._max_length = examples, encode, max_length
        self._end = epochs * len(examples)
        self._order = lru_cache(1)(partial(epoch_order, rows=len(examples), mix=mix, seed=shuffle_seed))
        # Encodes until one prompt fits, so that a broken template or a short context is known before workers start.
        if examples and all(len(encode(example)) > max_length for example in examples):
            raise _all_too_long("prompt", max_length, examples[0])

    @property
    def position(self) -> int:
        """How many prompts have been taken or dropped, which is the stream's whole state."""
        return self._position

    @position.setter
    def position(self, drawn: int) -> None:
        if drawn > self._end:  # the data or the epochs have shrunk, and the run would pass for finished
            rows = len(self._examples)
            cause = f"The checkpoint has drawn {drawn} prompts, and {self._end // rows} epoch(s) of {rows} have fewer."
            raise refuse("grpo.max_num_epochs", cause, f"Set it to {drawn // rows + 1} or more to go on.")
        self._position = drawn

    @property
    def remaining(self) -> int:
        return self._end - self._position

    def take(self, count: int) -> list[Prompt]:
        prompts: list[Prompt] = []
        too_long = []
        while self.remaining:
            epoch, index = divmod(self.position, len(self._examples))
            example = self._examples[self._order(epoch)[index]]
            try:
                tokens = self._encode(example)
            except RecipeError as error:  # the template took a row with these roles at the start, so this row is wrong
                logger.warning("Dropped a prompt. %s", error.problems[0].cause)
                self.dropped, self._position = self.dropped + 1, self._position + 1
                continue
            if len(tokens) > self._max_length:
                too_long.append(example.place)
            elif len(prompts) < count:
                prompts.append(Prompt(example, tokens, self.position))
            else:
                break  # only at a prompt that fits, so that the last step knows that it is the last
            self._position += 1
        if too_long:
            self.dropped += len(too_long)
            message = "Dropped %d prompts of over %d tokens, such as %s."
            logger.warning(message, len(too_long), self._max_length, too_long[0])
        return prompts


def validation_prompts(
    examples: Examples, encode: Callable[[Example], Tokens], max_length: int, most: int | None
) -> tuple[list[Prompt], list[Example]]:
    """The prompts that fit, and the examples that are too long. The data sets share `most` between them."""
    prompts, too_long = [], []
    for serial, index in fair_sample(examples.sizes, most):
        example = examples[index]
        if len(tokens := encode(example)) <= max_length:
            prompts.append(Prompt(example, tokens, serial))
        else:
            too_long.append(example)
    if too_long and not prompts:
        raise _all_too_long("validation prompt", max_length, too_long[0])
    if too_long:
        message = "%d validation prompts have over %d tokens, such as %s. They count as unsolved."
        logger.warning(message, len(too_long), max_length, too_long[0].place)
    return prompts, too_long


def _all_too_long(what: str, max_length: int, example: Example) -> RecipeError:
    cause = f"Every {what} is longer than {max_length} tokens, such as {example.place}."
    remedy = "Raise policy.max_total_sequence_length and data.max_input_seq_length."
    return refuse("policy.max_total_sequence_length", cause, remedy)
