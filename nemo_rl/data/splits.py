"""Data sets become rows for training and for validation, which share no prompt."""

import random
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from nemo_rl.config.problems import Problem, refuse
from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.order import MixEntry
from nemo_rl.data.repeats import Values, are_among, are_repeats
from nemo_rl.data.rows import Placed, some

_MOST_SHOWN = 5  # rows that a warning names
FAULT_OF_OVERLAP = "training rows have a validation prompt, and are left out", "Remove those rows."


class Source[Item](Protocol):
    """A data set whose rows have been checked."""

    source: DatasetConfig
    key: str
    seed: int
    rows: NDArray[np.uint32]  # those that can be used
    prompt_hashes: Values  # of all rows

    def example(self, row: int) -> Item: ...

    def one_of_each_form(self) -> list[Item]: ...

    def warnings(self) -> list[Problem]: ...


@dataclass(frozen=True)
class Subset[Item]:
    """Some rows of a data set."""

    dataset: Source[Item]
    rows: NDArray[np.uint32]

    @property
    def prompt_hashes(self) -> Values:
        hashes = self.dataset.prompt_hashes
        is_whole = len(self.rows) == len(hashes) and (self.rows[1:] > self.rows[:-1]).all()
        return hashes if is_whole else hashes[self.rows]

    def where(self, chosen: NDArray[np.bool_]) -> Self:
        return self if chosen.all() else type(self)(self.dataset, self.rows[chosen])


class Examples[Item](Sequence[Item]):
    """The examples of several subsets, one after another. Each is read from disk when it is asked for."""

    def __init__(self, parts: Iterable[Subset[Item]]) -> None:
        self.parts = list(parts)
        self.sizes = [len(part.rows) for part in self.parts]
        self._starts = list(accumulate(self.sizes, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Item:  # type: ignore[override]  # no slices
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        return self.parts[number].dataset.example(int(self.parts[number].rows[index - self._starts[number]]))


@dataclass(frozen=True)
class Splits[Item: Placed]:
    train: Examples[Item]
    validation: Examples[Item]
    faults: dict[str, Examples[Item]]  # the rows with each fault, by its name
    reported: tuple[Problem, ...] = ()  # a warning for each fault

    @property
    def mix(self) -> list[MixEntry]:
        """Empty unless the data sets have weights."""
        parts = self.train.parts
        return [MixEntry(len(part.rows), weight) for part in parts if (weight := part.dataset.source.weight)]

    def warnings(self) -> list[Problem]:
        return [*(warning for dataset in self._datasets for warning in dataset.warnings()), *self.reported]

    def one_of_each_form(self) -> list[Item]:
        return [example for dataset in self._datasets for example in dataset.one_of_each_form()]

    @property
    def _datasets(self) -> list[Source[Item]]:
        return list(dict.fromkeys(part.dataset for part in self.train.parts + self.validation.parts))


def reported(faults: dict[str, Examples[Any]], wordings: dict[str, tuple[str, str]]) -> tuple[Problem, ...]:
    """`wordings` has what is wrong with the rows of each fault, and its remedy."""

    def warning(rows: Examples[Placed], fault: str, remedy: str) -> Problem:
        places = [example.place for example in islice(rows, _MOST_SHOWN + 1)]
        return Problem("data", f"{len(rows)} {fault}: {some(places, _MOST_SHOWN)}.", remedy)

    return tuple(warning(rows, *wordings[name]) for name, rows in faults.items() if rows)


def shared_prompts[Item](part: Subset[Item], others: list[Subset[Item]]) -> NDArray[np.bool_]:
    return are_among(part.prompt_hashes, joined_hashes(others))


def split[Item: Placed](
    datasets: Iterable[Source[Item]],
    trains: bool,
    keeps_repeats: bool,
    are_shared: Callable[[Subset[Item], list[Subset[Item]]], NDArray[np.bool_]] = shared_prompts,
) -> Splits[Item]:
    """Validation has one row of each held-out prompt, unless it `keeps_repeats`, whose responses may differ."""
    train, validation = list[Subset[Item]](), list[Subset[Item]]()
    for dataset in datasets:
        part = Subset(dataset, dataset.rows)
        if dataset.key.startswith("data.validation"):
            validation.append(part)
            continue
        if dataset.source.split_validation_size:
            part, held_out = _hold_out(part, keeps_repeats)
            validation.append(held_out)
        train += [part] * trains

    overlap = []
    for number, part in enumerate(train):
        if others := [other for other in validation if other.dataset is not part.dataset]:
            shared, key = are_shared(part, others), part.dataset.key
            if shared.all():
                cause = f"Each of its prompts is a validation prompt too, such as {Examples([part])[0].place}."
                remedy = (
                    f"Validate on other prompts, or set data.validation to null and use {key}.split_validation_size."
                )
                raise refuse(key, cause, remedy)
            overlap.append(part.where(shared))
            train[number] = part.where(~shared)
    return Splits(Examples(train), Examples(validation), {"validation_overlap": Examples(overlap)})


def _hold_out[Item](part: Subset[Item], keeps_repeats: bool) -> tuple[Subset[Item], Subset[Item]]:
    """Splits by prompt, not by row, so that a repeated prompt never lands on both sides."""
    dataset, hashes = part.dataset, part.prompt_hashes
    distinct = np.flatnonzero(~are_repeats(hashes))
    count = max(1, round(len(distinct) * dataset.source.split_validation_size))
    if count >= len(distinct):
        cause = f"It leaves none of the {len(distinct)} distinct prompts to train on."
        raise refuse(f"{dataset.key}.split_validation_size", cause, "Lower it, or add rows.")
    chosen = hashes[distinct[random.Random(dataset.seed).sample(range(len(distinct)), count)]]
    del distinct
    is_chosen = are_among(hashes, chosen)
    if keeps_repeats:
        return part.where(~is_chosen), part.where(is_chosen)
    backwards = np.flatnonzero(is_chosen)[::-1]  # of a prompt's rows, the last stands for it
    ordered, last = np.unique(hashes[backwards], return_index=True)
    return part.where(~is_chosen), Subset(dataset, part.rows[backwards[last[np.searchsorted(ordered, chosen)]]])


def joined_hashes[Item](parts: list[Subset[Item]]) -> Values:
    return parts[0].prompt_hashes if len(parts) == 1 else np.concatenate([part.prompt_hashes for part in parts])
