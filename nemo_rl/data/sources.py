"""The data sets that a recipe can name, and where their rows come from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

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


_GSM8K = Format("question", "answer", "openai/gsm8k", "main", validation_split="test")
NAMED = {
    "GSM8K": _GSM8K,
    "gsm8k": _GSM8K,
    "OpenMathInstruct-2": Format(
        "problem", "expected_answer", "nvidia/OpenMathInstruct-2", None, "train_1M", "train_1M"
    ),
    "DAPOMath17K": Format("prompt", "reward_model.ground_truth", "BytedTsinghua-SIA/DAPO-Math-17k"),
    "DAPOMathAIME2024": Format("prompt", "reward_model.ground_truth", "BytedTsinghua-SIA/AIME-2024"),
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
    return _from_hub(name or str(form.hub_name), source.subset or form.subset, split, key)


def _refuse_hub_keys(source: DatasetConfig, key: str) -> None:
    if source.split or source.subset:
        name = "split" if source.split else "subset"
        raise refuse(f"{key}.{name}", f"Only a data set on the Hub has a {name}.", "Remove it.")


def _from_hub(name: str, subset: str | None, split: str, key: str) -> Iterator[tuple[str, Row]]:
    import datasets

    try:
        dataset = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # it raises whatever its HTTP client and its file readers do
        cause = f"The data set {name} could not be loaded: {str(error).strip().splitlines()[0]}"
        remedy = f"Check the name, split and network, or give a copy as {key}.data_path."
        raise Unavailable([Problem(key, cause, remedy)]) from None
    return ((f"{name}, row {number}", row) for number, row in enumerate(dataset, start=1))
