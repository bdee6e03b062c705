"""The training and validation prompts, tokenised and in order."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nemo_rl.data.examples import Example, Examples
from nemo_rl.data.order import MixEntry, fair_sample
from nemo_rl.data.stream import Stream, all_too_long
from nemo_rl.records.trajectory import Tokens

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Prompt:
    example: Example
    tokens: Tokens
    serial: int  # its position in the stream, which seeds its responses and names its group

    @property
    def length(self) -> int:
        return len(self.tokens)


class PromptStream(Stream[Example, Prompt]):
    noun = "prompt"

    def __init__(
        self,
        examples: Sequence[Example],
        encode: Callable[[Example], Tokens],
        max_length: int,
        epochs: int = 1,
        shuffle_seed: int | None = None,
        mix: Sequence[MixEntry] = (),
        epochs_key: str = "grpo.max_num_epochs",
    ) -> None:
        def tokenise(example: Example, serial: int) -> Prompt:
            return Prompt(example, encode(example), serial)

        super().__init__(examples, tokenise, max_length, epochs, shuffle_seed, mix, epochs_key)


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
        raise all_too_long("validation prompt", max_length, too_long[0])
    if too_long:
        message = "%d validation prompts have over %d tokens, such as %s. They count as unsolved."
        logger.warning(message, len(too_long), max_length, too_long[0].place)
    return prompts, too_long
