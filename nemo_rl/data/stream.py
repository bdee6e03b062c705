"""The rows of all epochs, tokenised and in order. A row that is too long is dropped and counted, and never cut."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Protocol

from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.data.order import MixEntry, epoch_order
from nemo_rl.data.rows import Placed, some

logger = logging.getLogger(__name__)


class Tokenised(Protocol):
    @property
    def length(self) -> int: ...


class Stream[Row: Placed, Item: Tokenised]:
    """`take` runs on into the next epoch, so only the last call can return too few."""

    noun = "row"

    def __init__(
        self,
        rows: Sequence[Row],
        tokenise: Callable[[Row, int], Item],  # it is also given the row's position in the stream
        max_length: int,
        epochs: int,
        shuffle_seed: int | None,
        mix: Sequence[MixEntry],
        epochs_key: str,
    ) -> None:
        self._position = 0
        self.dropped = 0
        self.rows, self._tokenise, self._max_length = rows, tokenise, max_length
        self._end = epochs * len(rows)
        self._epochs_key = epochs_key
        self._order = lru_cache(1)(partial(epoch_order, rows=len(rows), mix=mix, seed=shuffle_seed))
        # Encodes until one row fits, so that a broken template or a short context is known before workers start.
        if rows and all(tokenise(row, 0).length > max_length for row in rows):
            raise all_too_long(self.noun, max_length, rows[0])

    @property
    def position(self) -> int:
        """How many rows have been taken or dropped, which is the stream's whole state."""
        return self._position

    @position.setter
    def position(self, drawn: int) -> None:
        if drawn > self._end:  # the data or the epochs have shrunk, and the run would pass for finished
            rows = len(self.rows)
            epochs = self._end // rows
            cause = f"The checkpoint has drawn {drawn} {self.noun}s, and {epochs} epoch(s) of {rows} have fewer."
            raise refuse(self._epochs_key, cause, f"Set it to {drawn // rows + 1} or more to go on.")
        self._position = drawn

    @property
    def remaining(self) -> int:
        return self._end - self._position

    def fork[Other: Tokenised](self, tokenise: Callable[[Row, int], Other]) -> "Stream[Row, Other]":
        """The coming rows, with another function to tokenise them. Taking those leaves this stream where it is."""
        forked: Stream[Row, Any] = copy.copy(self)
        forked._tokenise = tokenise
        return forked

    def take(self, count: int, quietly: bool = False) -> list[Item]:
        log = logger.debug if quietly else logger.warning
        items: list[Item] = []
        too_long = []
        while self.remaining:
            epoch, index = divmod(self.position, len(self.rows))
            row = self.rows[self._order(epoch)[index]]
            try:
                item = self._tokenise(row, self.position)
            except RecipeError as error:  # the template took a row with these roles at the start, so this row is wrong
                log("Dropped a %s. %s", self.noun, error.problems[0].cause)
                self.dropped, self._position = self.dropped + 1, self._position + 1
                continue
            if item.length > self._max_length:
                too_long.append(row.place)
            elif len(items) < count:
                items.append(item)
            else:
                break  # only at a row that fits, so that the last step knows that it is the last
            self._position += 1
        if too_long:
            self.dropped += len(too_long)
            message = "Dropped %d %ss of over %d tokens: %s."
            log(message, len(too_long), self.noun, self._max_length, some(too_long))
        return items


def all_too_long(what: str, max_length: int, row: Placed) -> RecipeError:
    cause = f"Every {what} is longer than {max_length} tokens, such as {row.place}."
    remedy = "Raise policy.max_total_sequence_length and data.max_input_seq_length."
    return refuse("policy.max_total_sequence_length", cause, remedy)
