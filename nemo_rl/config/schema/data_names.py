"""What a recipe's data sets are called in metrics and samples."""

import re
from collections.abc import Iterable, Mapping
from itertools import chain, count
from pathlib import PurePath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nemo_rl.config.schema.data import DatasetConfig

_EXTENSIONS = re.compile(r"(\.(jsonl?|ndjson|[ct]sv|parquet|xlsx|gz|bz2|zst))+$", re.IGNORECASE)
MAX_NAME = 64


def fit_for_a_metric(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text)[:MAX_NAME].strip("_.-")


def distinct_names(sources: Mapping[str, "DatasetConfig"], taken: Iterable[str] = ()) -> dict[str, str]:
    """A name for each key. Equal names are told apart by subset, split or folder, and failing that by a number."""
    options = {key: _options(source) for key, source in sources.items()}
    names, used = {}, set(taken)
    for key in sorted(sources, key=lambda key: sources[key].name is None):  # written names come first
        rivals = [other for other in options.values() if other[0] == options[key][0]]
        levels = (n for n in range(len(rivals[0])) if len({rival[n] for rival in rivals}) == len(rivals))
        name = options[key][next(levels, 0)]
        names[key] = next(own for own in chain([name], (f"{name}_{n}" for n in count(2))) if own not in used)
        used.add(names[key])
    return names


def _options(source: "DatasetConfig") -> list[str]:
    """The plain name, then longer ones."""
    if source.name:
        return [source.name] * 4
    fixed = re.split(r"[*?\[]", source.data_path or source.task or source.dataset_name)[0]
    words = [word for part in PurePath(_EXTENSIONS.sub("", fixed)).parts if (word := fit_for_a_metric(part))]
    folder, name = ["", "data", *words][-2:]
    longer = [name, source.subset], [name, source.subset, source.split], [folder, name]
    return [name, *(fit_for_a_metric("_".join(filter(None, parts))) for parts in longer)]
