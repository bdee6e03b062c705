"""A recipe's data sets become examples for training and for validation, which share no prompt."""

import random
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nemo_rl.config import Config
from nemo_rl.config.problems import Problem, refuse
from nemo_rl.data.dataset import Dataset, Example
from nemo_rl.data.golds import GoldStatus
from nemo_rl.data.order import MixEntry
from nemo_rl.data.repeats import Values, are_among, are_repeats
from nemo_rl.data.rows import some

_MOST_SHOWN = 5  # rows that a warning names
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
class Subset:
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
    """The examples of several subsets, one after another. Each is read from disk when it is asked for."""

    def __init__(self, parts: Iterable[Subset]) -> None:
        self.parts = list(parts)
        self.sizes = [len(part.rows) for part in self.parts]
        self._starts = list(accumulate(self.sizes, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]  # no slices
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        return self.parts[number].dataset.example(int(self.parts[number].rows[index - self._starts[number]]))


@dataclass(frozen=True)
class Splits:
    train: Examples
    validation: Examples
    faults: dict[str, Examples]  # the rows with each of `_FAULTS`
    mix: list[MixEntry]  # empty unless the data sets have weights

    def warnings(self) -> list[Problem]:
        """A data set without any gold is no fault: its reward needs none."""
        among_golds = (p for p in self.faults["rows_without_gold"].parts if not p.dataset.gold_statuses.all())
        faults = self.faults | {"rows_without_gold": Examples(among_golds)}
        of_templates = [warning for dataset in self._datasets for warning in dataset.warnings()]
        return of_templates + [_warning(rows, *_FAULTS[name]) for name, rows in faults.items() if rows]

    def one_of_each_form(self) -> list[Example]:
        return [example for dataset in self._datasets for example in dataset.one_of_each_form()]

    @property
    def _datasets(self) -> list[Dataset]:
        return list(dict.fromkeys(part.dataset for part in self.train.parts + self.validation.parts))


def _warning(rows: Examples, fault: str, remedy: str) -> Problem:
    places = [example.place for example in islice(rows, _MOST_SHOWN + 1)]
    return Problem("data", f"{len(rows)} {fault}: {some(places, _MOST_SHOWN)}.", remedy)


def load_examples(config: Config, trains: bool = True) -> Splits:
    """Reads and splits the data. Unless the run `trains`, only the data that validation needs is read."""
    datasets, train, validation = list[Dataset](), list[Subset](), list[Subset]()
    for key, source in config.data.sources_in_use(trains):
        seed = config.grpo.seed if source.seed is None else source.seed
        datasets.append(dataset := Dataset(source, key, seed, config.env[source.env_name].grades_math))
        part = Subset(dataset, dataset.rows)
        if key.startswith("data.validation"):
            validation.append(part)
        elif source.split_validation_size:
            kept, held_out = _hold_out(part)
            train, validation = [*train, kept], [*validation, held_out]
        else:
            train.append(part)

    train = train if trains else []
    shared = [_in_validation(part, validation, config) for part in train]
    overlap = Examples(part.where(mask) for part, mask in zip(train, shared, strict=True))
    train = [part.where(~mask) for part, mask in zip(train, shared, strict=True)]
    for part, lost in zip(train, overlap.parts, strict=True):
        if not len(part.rows):
            cause = f"Each of its prompts is a validation prompt too, such as {Examples([lost])[0].place}."
            key = part.dataset.key
            remedy = f"Validate on other prompts, or set data.validation to null and use {key}.split_validation_size."
            raise refuse(key, cause, remedy)

    faults = _gold_faults(datasets) | {"duplicates": _duplicates(train), "validation_overlap": overlap}
    mix = [MixEntry(len(part.rows), weight) for part in train if (weight := part.dataset.source.weight)]
    return Splits(Examples(train), Examples(validation), faults, mix)


def _hold_out(part: Subset) -> tuple[Subset, Subset]:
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
    return part.where(~is_chosen), Subset(dataset, part.rows[backwards[last[np.searchsorted(ordered, chosen)]]])


def _in_validation(part: Subset, validation: list[Subset], config: Config) -> NDArray[np.bool_]:
    others = [other for other in validation if other.dataset is not part.dataset]
    if not others:
        return np.zeros(len(part.rows), bool)
    shared = are_among(part.prompt_hashes, _joined(others))
    if config.env[part.dataset.source.env_name].step and shared.any():
        # A game may open with the same words each time, and then the rest of the row is the task.
        tasks = {repr(sorted(example.row.items())) for example in Examples(others)}
        candidates = Examples([part.where(shared)])
        shared[shared] = [repr(sorted(example.row.items())) in tasks for example in candidates]
    return shared


def _duplicates(train: list[Subset]) -> Examples:
    if not train:
        return Examples([])
    repeats = np.split(are_repeats(_joined(train)), np.cumsum([len(part.rows) for part in train[:-1]], dtype=int))
    return Examples(part.where(mask) for part, mask in zip(train, repeats, strict=True))


def _joined(parts: list[Subset]) -> Values:
    return parts[0].prompt_hashes if len(parts) == 1 else np.concatenate([part.prompt_hashes for part in parts])


def _gold_faults(datasets: list[Dataset]) -> dict[str, Examples]:
    def rows(status: GoldStatus, chosen: Iterable[Dataset]) -> Examples:
        return Examples(Subset(d, np.flatnonzero(d.gold_statuses == status.value).astype(np.uint32)) for d in chosen)

    return {
        "empty_golds": rows(GoldStatus.EMPTY, (d for d in datasets if d.needs_golds)),
        "rows_without_gold": rows(GoldStatus.EMPTY, (d for d in datasets if not d.needs_golds)),
        "golds_that_are_no_answer": rows(GoldStatus.NO_ANSWER, datasets),
        "ambiguous_golds": rows(GoldStatus.AMBIGUOUS, datasets),
    }
