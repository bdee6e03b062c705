"""A recipe's data sets become examples for training and for validation, which share no prompt."""

import random
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Self, overload

import numpy as np
from numpy.typing import NDArray

from nemo_rl.config import Config
from nemo_rl.config.problems import Problem, refuse
from nemo_rl.data.chats import is_message
from nemo_rl.data.dataset import Dataset, Example
from nemo_rl.data.golds import Kind
from nemo_rl.data.order import Share
from nemo_rl.data.repeats import Values, are_among, are_repeats
from nemo_rl.data.rows import some

__all__ = ["Example", "Examples", "Splits", "is_message", "load_examples"]

_NAMED = 5  # places in a warning
_FAULTS = {
    "empty_golds": ("rows have an empty gold answer and are left out", "Mend or remove those rows."),
    "rows_without_gold": ("rows have no gold answer, unlike the rest", "Their reward is given None for it."),
    "golds_that_are_no_answer": (
        "rows have a gold such as proof, #N/A or a list of texts, and are left out",
        "Mend or remove those rows.",
    ),
    "ambiguous_golds": (
        "rows have a gold such as 1,000 or 1.000, which may be one or a thousand, and are left out",
        "Write it as 1000, or with another number of decimals.",
    ),
    "duplicates": ("training rows repeat another row's prompt", "They are trained on as often as they occur."),
    "validation_overlap": ("training rows have a validation prompt, and are left out", "Remove those rows."),
}


@dataclass(frozen=True)
class Part:
    """Some rows of a data set."""

    dataset: Dataset
    rows: NDArray[np.uint32]

    @property
    def prompt_hashes(self) -> Values:
        hashes = self.dataset.prompt_hashes
        is_whole = len(self.rows) == len(hashes) and (self.rows[1:] > self.rows[:-1]).all()
        return hashes if is_whole else hashes[self.rows]

    def where(self, chosen: NDArray[np.bool_]) -> Self:
        return self if chosen.all() else type(self)(self.dataset, self.rows[chosen])


class Examples(Sequence[Example]):
    """Each is read from disk when it is asked for."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self.parts = list(parts)
        self._starts = list(accumulate((len(part.rows) for part in self.parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[own] for own in range(len(self))[index]]
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        return self.parts[number].dataset.example(int(self.parts[number].rows[index - self._starts[number]]))

    def places(self, most: int) -> list[str]:
        return list(islice((part.dataset.place(int(row)) for part in self.parts for row in part.rows), most))


@dataclass(frozen=True)
class Splits:
    train: Examples
    validation: Examples
    faults: dict[str, Examples]  # the rows with each of `_FAULTS`
    mix: list[Share]  # empty unless the data sets have weights

    def warnings(self) -> list[Problem]:
        """A data set without any gold is no fault: its reward needs none."""
        among_golds = (part for part in self.faults["rows_without_gold"].parts if not part.dataset.gold_kinds.all())
        return [
            Problem("data", f"{len(rows)} {_FAULTS[name][0]}: {some(rows.places(_NAMED + 1))}.", _FAULTS[name][1])
            for name, rows in (self.faults | {"rows_without_gold": Examples(among_golds)}).items()
            if rows
        ]

    def one_of_each_form(self) -> list[Example]:
        datasets = dict.fromkeys(part.dataset for part in self.train.parts + self.validation.parts)
        return [example for dataset in datasets for example in dataset.one_of_each_form()]


def load_examples(config: Config, trains: bool = True) -> Splits:
    """For scoring alone, a training data set is read only if validation rows are split off it."""
    datasets, train, validation = list[Dataset](), list[Part](), list[Part]()
    for key, source in config.data.sources_in_use(trains):
        seed = config.grpo.seed if source.seed is None else source.seed
        datasets.append(dataset := Dataset(source, key, seed, config.env[source.env_name].grades_math))
        part = Part(dataset, dataset.rows)
        if key.startswith("data.validation"):
            validation.append(part)
        elif source.split_validation_size:
            kept, held_out = _hold_out(part)
            train, validation = [*train, kept], [*validation, held_out]
        else:
            train.append(part)

    train = train if trains else []
    shared = [_are_validated_on(part, validation, config) for part in train]
    overlap = Examples(part.where(own) for part, own in zip(train, shared, strict=True))
    train = [part.where(~own) for part, own in zip(train, shared, strict=True)]
    for part, lost in zip(train, overlap.parts, strict=True):
        if not len(part.rows):
            cause = f"Each of its prompts is a validation prompt too, such as {Examples([lost]).places(1)[0]}."
            key = part.dataset.key
            remedy = f"Validate on other prompts, or set data.validation to null and use {key}.split_validation_size."
            raise refuse(key, cause, remedy)

    faults = _gold_faults(datasets) | {"duplicates": _duplicates(train), "validation_overlap": overlap}
    mix = [Share(len(part.rows), weight) for part in train if (weight := part.dataset.source.weight)]
    return Splits(Examples(train), Examples(validation), faults, mix)


def _hold_out(part: Part) -> tuple[Part, Part]:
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
    backwards = np.flatnonzero(is_chosen)[::-1]  # of a prompt's rows, the last stands for it
    ordered, last = np.unique(hashes[backwards], return_index=True)
    return part.where(~is_chosen), Part(dataset, part.rows[backwards[last[np.searchsorted(ordered, chosen)]]])


def _are_validated_on(part: Part, validation: list[Part], config: Config) -> NDArray[np.bool_]:
    others = [own for own in validation if own.dataset is not part.dataset]
    if not others:
        return np.zeros(len(part.rows), bool)
    shared = are_among(part.prompt_hashes, _joined(others))
    if config.env[part.dataset.source.env_name].step and shared.any():
        # A game may open with the same words each time, and then the rest of the row is the task.
        tasks = {repr(sorted(example.row.items())) for example in Examples(others)}
        shared[shared] = [
            repr(sorted(example.row.items())) in tasks for example in Examples([part.where(shared.copy())])
        ]
    return shared


def _duplicates(train: list[Part]) -> Examples:
    if not train:
        return Examples([])
    repeats = np.split(are_repeats(_joined(train)), np.cumsum([len(part.rows) for part in train[:-1]], dtype=int))
    return Examples(part.where(own) for part, own in zip(train, repeats, strict=True))


def _joined(parts: list[Part]) -> Values:
    return parts[0].prompt_hashes if len(parts) == 1 else np.concatenate([part.prompt_hashes for part in parts])


def _gold_faults(datasets: list[Dataset]) -> dict[str, Examples]:
    def rows(kind: Kind, chosen: Iterable[Dataset]) -> Examples:
        return Examples(Part(own, np.flatnonzero(own.gold_kinds == kind.value).astype(np.uint32)) for own in chosen)

    return {
        "empty_golds": rows(Kind.EMPTY, (own for own in datasets if own.needs_golds)),
        "rows_without_gold": rows(Kind.EMPTY, (own for own in datasets if not own.needs_golds)),
        "golds_that_are_no_answer": rows(Kind.NO_ANSWER, datasets),
        "ambiguous_golds": rows(Kind.AMBIGUOUS, datasets),
    }
