"""The conversations or pairs of training and validation, tokenised and in order."""

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nemo_rl.config.problems import RecipeError
from nemo_rl.data.conversations import OfflineRow
from nemo_rl.data.order import fair_sample
from nemo_rl.data.rows import some
from nemo_rl.data.splits import Examples
from nemo_rl.data.stream import Stream, all_too_long
from nemo_rl.records.trajectory import Sample

logger = logging.getLogger(__name__)

Encode = Callable[[OfflineRow], list[Sample]]


@dataclass(frozen=True, eq=False)
class Encoded:
    row: OfflineRow
    samples: list[Sample]  # a conversation's sequences, or a pair's chosen and rejected

    @property
    def length(self) -> int:
        return max(len(sample.prompt) + len(sample.response) for sample in self.samples)


RowStream = Stream[OfflineRow, Encoded]


def validation_rows(
    rows: Examples[OfflineRow], encode: Encode, max_length: int, most: int | None
) -> tuple[list[Encoded], list[OfflineRow]]:
    """The rows that can be scored, and those that are dropped. The data sets share `most` between them."""
    kept, too_long, failed = [], [], []
    for _, index in fair_sample(rows.sizes, most):
        row = rows[index]
        try:
            encoded = Encoded(row, encode(row))
        except RecipeError as error:
            logger.warning("Dropped a validation row. %s", error.problems[0].cause)
            failed.append(row)
            continue
        if encoded.length <= max_length:
            kept.append(encoded)
        else:
            too_long.append(row)
    if too_long and not kept:
        raise all_too_long("validation row", max_length, too_long[0])
    if too_long:
        places = some([row.place for row in too_long])
        logger.warning("Dropped %d validation rows of over %d tokens: %s.", len(too_long), max_length, places)
    return kept, too_long + failed


@dataclass
class Lengths:
    lengths: list[int] = field(default_factory=list)  # ascending; those of huge rows are lower bounds
    too_long: list[str] = field(default_factory=list)  # the rows' places
    failed: list[str] = field(default_factory=list)  # why the chat template cannot take a row
    first: Encoded | None = None  # that fits


def measure(rows: Sequence[OfflineRow], encode: Encode, max_length: int, most: int = 20_000) -> Lengths:
    """Tokenises every row, or a random `most` of them."""
    found = Lengths()
    for index in sorted(random.Random(0).sample(range(len(rows)), min(len(rows), most))):
        row = rows[index]
        try:
            encoded = Encoded(row, encode(row))
        except RecipeError as error:
            found.failed.append(error.problems[0].cause)
            continue
        found.lengths.append(encoded.length)
        if encoded.length > max_length:
            found.too_long.append(row.place)
        else:
            found.first = found.first or encoded
    found.lengths.sort()
    return found
