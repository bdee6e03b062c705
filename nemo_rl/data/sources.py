"""The data sets that a recipe can name, and where their rows come from."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.config.paths import locate
from nemo_rl.config.problems import Problem, refuse
from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data import generated
from nemo_rl.data.files import SUFFIXES, Row, read_rows
from nemo_rl.models.hub import Unavailable


@dataclass(frozen=True)
class Format:
    prompt: str
    gold: str  # a column, or `column.field`
    hub_name: str | None = None
    subset: str | None = None
    train_split: str = "train"
    validation_split: str = "train"
    generate: Callable[[int], Iterator[Row]] | None = None
    split_folder: str | None = None  # holds each split as <split>-*, so that one can be fetched without the others
    once_in: tuple[str, ...] = ()  # the uses, train or validation, in which a row's copies are left out


_GSM8K = Format("question", "answer", "openai/gsm8k", "main", validation_split="test")
_DAPO = "prompt", "reward_model.ground_truth"
NAMED = {
    "GSM8K": _GSM8K,
    "gsm8k": _GSM8K,
    "OpenMathInstruct-2": Format(
        "problem", "expected_answer", "nvidia/OpenMathInstruct-2", None, "train_1M", "train_1M", split_folder="data"
    ),
    # The Hub holds each of these 100 and 32 times. In validation, AIME's copies make the accuracy avg@32.
    "DAPOMath17K": Format(*_DAPO, "BytedTsinghua-SIA/DAPO-Math-17k", once_in=("train", "validation")),
    "DAPOMathAIME2024": Format(*_DAPO, "BytedTsinghua-SIA/AIME-2024", once_in=("train",)),
    "DeepScaler": Format("problem", "answer", "agentica-org/DeepScaleR-Preview-Dataset"),
    "AIME2024": Format("problem", "answer", "HuggingFaceH4/aime_2024"),
    "Sums": Format("input", "output", generate=generated.sums),
    "CommonestLetter": Format("input", "output", generate=generated.commonest_letter),
    "SecretLetter": Format("input", "output", generate=generated.secret_letter),
    "Products": Format("input", "output", generate=generated.products),
}


def format_of(source: DatasetConfig) -> Format:
    return NAMED.get(source.dataset_name) or Format(source.input_key, source.output_key)


def rows_of(source: DatasetConfig, key: str, seed: int) -> Iterator[tuple[str, Row]]:
    """Each row with its place. `key` is the data set's key in the recipe."""
    form, rows = format_of(source), _stored_rows(source, key, seed)
    return _without_copies(rows, form) if key.split(".")[1] in form.once_in else rows


def _without_copies(rows: Iterator[tuple[str, Row]], form: Format) -> Iterator[tuple[str, Row]]:
    """A copy has the same prompt and gold, whatever its id."""
    columns, seen = (form.prompt, "messages", form.gold, form.gold.partition(".")[0]), set[str]()
    for place, row in rows:
        if (content := repr([row.get(column) for column in columns])) not in seen:
            seen.add(content)
            yield place, row


def _stored_rows(source: DatasetConfig, key: str, seed: int) -> Iterator[tuple[str, Row]]:
    form, name = format_of(source), source.data_path
    if name is not None and (path := locate(name)).suffix.lower() in SUFFIXES:
        if not path.is_file():
            raise refuse(f"{key}.data_path", f"There is no file {name}.", "Give a path from the folder you run in.")
        _refuse_hub_keys(source, key)
        return read_rows(path, form.prompt)
    if name is not None and locate(name).is_file():
        raise refuse(f"{key}.data_path", "Its format is unknown.", f"End its name with one of {', '.join(SUFFIXES)}.")
    if name is None and form.generate:
        _refuse_hub_keys(source, key)
        return ((f"{source.dataset_name}, row {n}", row) for n, row in enumerate(form.generate(seed), start=1))
    split = source.split or (form.validation_split if key.startswith("data.validation") else form.train_split)
    return _from_hub(name or str(form.hub_name), source.subset or form.subset, split, key, form)


def _refuse_hub_keys(source: DatasetConfig, key: str) -> None:
    if source.split or source.subset:
        name = "split" if source.split else "subset"
        raise refuse(f"{key}.{name}", f"Only a data set on the Hub has a {name}.", "Remove it.")


def _from_hub(name: str, subset: str | None, split: str, key: str, form: Format) -> Iterator[tuple[str, Row]]:
    import datasets

    # A copy under another name may be laid out in another way.
    is_laid_out = name == form.hub_name or any(Path(name).glob(f"{form.split_folder}/{form.train_split}-*"))
    try:
        if form.split_folder and is_laid_out and subset in (None, "default"):
            dataset = _only_split(name, form.split_folder, split)
        else:
            dataset = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # it raises whatever its HTTP client and its file readers do
        cause = f"The data set {name} could not be loaded: {str(error).strip().splitlines()[0]}"
        remedy = f"Check the name, split and network, or give a copy as {key}.data_path."
        raise Unavailable([Problem(key, cause, remedy)]) from None
    return ((f"{name}, row {number}", row) for number, row in enumerate(dataset, start=1))


def _only_split(name: str, folder: str, split: str) -> Any:
    """`load_dataset` prepares every split, and offline it cannot find what it fetched for `data_files`."""
    import datasets
    from huggingface_hub import snapshot_download

    files = {own: f"{own}-*" for own in re.findall(r"(?:^|\+)\s*(\w+)", split)}  # as in train_1M[:10%]+train_2M
    patterns = [f"{folder}/{pattern}" for pattern in files.values()]
    root = name if Path(name).is_dir() else snapshot_download(name, repo_type="dataset", allow_patterns=patterns)
    if missing := [pattern for pattern in patterns if not any(Path(root).glob(pattern))]:
        raise FileNotFoundError(f"it has no files {missing[0]} for the split {split}.")
    return datasets.load_dataset(str(Path(root, folder)), data_files=files, split=split)
