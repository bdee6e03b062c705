"""The data sets that a recipe can name, and where their rows come from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched

from nemo_rl.config.paths import locate
from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data import generated
from nemo_rl.data.columns import Columns
from nemo_rl.data.files import COMPRESSIONS, TEXT_SUFFIXES, is_data_file, read_batches
from nemo_rl.data.hub import Repository
from nemo_rl.data.rows import Batch, Cells, Row, between
from nemo_rl.models.hub import may_be_on_the_hub

_GENERATED_BATCH = 256


@dataclass(frozen=True)
class Format:
    prompt: str
    gold: str | None  # a column, or `column.field`
    hub_name: str | None = None
    subset: str | None = None
    train_split: str = "train"
    validation_splits: tuple[str, ...] = ("validation", "test", "train")  # the first that it has
    generate: Callable[[int], Iterator[Row]] | None = None
    once_in: tuple[str, ...] = ()  # the uses, train or validation, in which a row's copies are left out


_GSM8K = Format("question", "answer", "openai/gsm8k", "main", validation_splits=("test",))
_DAPO = "prompt", "reward_model.ground_truth"
NAMED = {
    "GSM8K": _GSM8K,
    "gsm8k": _GSM8K,
    "OpenMathInstruct-2": Format(
        "problem", "expected_answer", "nvidia/OpenMathInstruct-2", None, "train_1M", ("train_1M",)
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


def prompt_columns(source: DatasetConfig) -> list[str]:
    """In order of preference. A recipe may inherit a data set's name, and give a file with the usual columns."""
    return list(dict.fromkeys([format_of(source).prompt, *["input"] * (source.dataset_name in NAMED), "messages"]))


def gold_columns(source: DatasetConfig) -> list[str]:
    return list(dict.fromkeys(filter(None, [format_of(source).gold, "output" * (source.dataset_name in NAMED)])))


def batches_of(source: DatasetConfig, key: str, seed: int) -> Iterator[Batch]:
    """`key` is the data set's key in the recipe."""
    batches = _stored(source, key, seed)
    if key.split(".")[1] in format_of(source).once_in:
        batches = _without_copies(batches, source)
    return between(batches, 0, source.max_samples) if source.max_samples else batches


def _without_copies(batches: Iterator[Batch], source: DatasetConfig) -> Iterator[Batch]:
    """A copy has the same prompt and gold, whatever its id."""
    wanted, seen = (prompt_columns(source), gold_columns(source)), set[int]()
    for batch in batches:
        new = []
        for index, values in enumerate(zip(*Columns.of(batch, *wanted).values(batch.column), strict=True)):
            if (content := hash(repr(values))) not in seen:
                seen.add(content)
                new.append(index)
        if new:
            yield batch.take(new)


def _stored(source: DatasetConfig, key: str, seed: int) -> Iterator[Batch]:
    form, name = format_of(source), source.data_path
    if name is None and form.generate:
        _refuse_hub_keys(source, key)
        return _generated(form.generate(seed), source.dataset_name)
    if name is not None and not (path := locate(name)).is_dir():
        if path.is_file() and is_data_file(name):
            _refuse_hub_keys(source, key)
            return read_batches(path, str(path), prompt_columns(source))
        if path.exists():
            remedy = (
                f"Save it as {', '.join(TEXT_SUFFIXES)}, .parquet or .xlsx. "
                f"Text may be compressed, as {', '.join(COMPRESSIONS)}."
            )
            raise refuse(f"{key}.data_path", "Its format is unknown.", remedy)
        if is_data_file(name) or not may_be_on_the_hub(name):
            raise refuse(f"{key}.data_path", f"There is no file {name}.", "Give a path from the folder you run in.")
    usual = form.validation_splits if key.startswith("data.validation") else (form.train_split,)
    repository = Repository(name or str(form.hub_name), source.subset or form.subset, key, prompt_columns(source))
    return repository.batches([source.split] if source.split else usual)


def _generated(rows: Iterator[Row], name: str) -> Iterator[Batch]:
    for part in batched(enumerate(rows, start=1), _GENERATED_BATCH):
        numbers, cells = [number for number, _ in part], [list(row.values()) for _, row in part]
        yield Cells(f"{name}, row ", numbers, list(part[0][1]), cells)


def _refuse_hub_keys(source: DatasetConfig, key: str) -> None:
    if source.split or source.subset:
        name = "split" if source.split else "subset"
        raise refuse(f"{key}.{name}", f"Only a folder or a data set on the Hub has a {name}.", "Set it to null.")
