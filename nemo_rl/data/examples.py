"""A recipe's data sets become prompts for training and for validation."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from nemo_rl.config import Config
from nemo_rl.config.problems import Problem
from nemo_rl.data import splits
from nemo_rl.data.dataset import Dataset, Example
from nemo_rl.data.golds import GoldStatus
from nemo_rl.data.gym import require_a_scorer
from nemo_rl.data.repeats import are_repeats
from nemo_rl.data.splits import FAULT_OF_OVERLAP, Subset, joined_hashes, reported, shared_prompts, split

Examples = splits.Examples[Example]
Splits = splits.Splits[Example]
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
    "validation_overlap": FAULT_OF_OVERLAP,
}


def load_examples(config: Config, trains: bool = True) -> Splits:
    """Reads and splits the data. Unless the run `trains`, only the data that validation needs is read."""
    datasets = []
    for key, source in config.data.sources_in_use(trains):
        require_a_scorer(config, source, key)
        seed = config.online.seed if source.seed is None else source.seed
        datasets.append(Dataset(source, key, seed, config.env[source.env_name].grades_math))
    found: Splits = split(datasets, trains, keeps_repeats=False, are_shared=partial(_in_validation, config))
    others = {"duplicates": _duplicates(found.train.parts)} | found.faults
    # A data set without any gold is no fault: its reward needs none.
    with_golds = [dataset for dataset in datasets if dataset.needs_golds or not dataset.gold_statuses.all()]
    warnings = *_keys_of_sft(config), *reported(_gold_faults(with_golds) | others, _FAULTS)
    return replace(found, faults=_gold_faults(datasets) | others, reported=warnings)


def _keys_of_sft(config: Config) -> list[Problem]:
    asked = {"data.add_bos": config.data.add_bos, "data.add_eos": not config.data.add_eos}
    cause = "has no effect on RL, whose prompts are what the chat template makes them."
    return [Problem(key, f"{key} {cause}", "Remove it.") for key, is_asked in asked.items() if is_asked]


def _in_validation(config: Config, part: Subset[Example], others: list[Subset[Example]]) -> NDArray[np.bool_]:
    shared = shared_prompts(part, others)
    env = config.env[part.dataset.source.env_name]
    if (env.step or env.has_agent) and shared.any():
        # A game may open with the same words each time, and then the rest of the row is the task.
        tasks = {repr(sorted(example.row.items())) for example in Examples(others)}
        candidates = Examples([part.where(shared)])
        shared[shared] = [repr(sorted(example.row.items())) in tasks for example in candidates]
    return shared


def _duplicates(train: list[Subset[Example]]) -> Examples:
    if not train:
        return Examples([])
    repeats = np.split(are_repeats(joined_hashes(train)), np.cumsum([len(part.rows) for part in train[:-1]], dtype=int))
    return Examples(part.where(mask) for part, mask in zip(train, repeats, strict=True))


def _gold_faults(datasets: list[Dataset]) -> dict[str, Examples]:
    def rows(status: GoldStatus, chosen: Iterable[Dataset]) -> Examples:
        return Examples(Subset(d, np.flatnonzero(d.gold_statuses == status.value).astype(np.uint32)) for d in chosen)

    return {
        "empty_golds": rows(GoldStatus.EMPTY, (d for d in datasets if d.needs_golds)),
        "rows_without_gold": rows(GoldStatus.EMPTY, (d for d in datasets if not d.needs_golds)),
        "golds_that_are_no_answer": rows(GoldStatus.NO_ANSWER, datasets),
        "ambiguous_golds": rows(GoldStatus.AMBIGUOUS, datasets),
    }
