"""The data sets that a recipe can name, and where their rows come from."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nemo_rl.config.paths import files_at, is_glob, locate
from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.data import GYM, DatasetConfig
from nemo_rl.data import generated, gym
from nemo_rl.data.calculator_chats import calculator_chats
from nemo_rl.data.columns import Columns
from nemo_rl.data.files import COMPRESSIONS, TEXT_SUFFIXES, is_data_file, read_batches
from nemo_rl.data.hub import HubDataset
from nemo_rl.data.json_rows import batched_rows
from nemo_rl.data.rows import Batch, Row, between, find_column
from nemo_rl.data.shards import in_natural_order, readable
from nemo_rl.models.hub import may_be_on_the_hub


@dataclass(frozen=True)
class Format:
    prompt: str
    gold: str | None  # a column, or `column.field`
    hub_name: str | None = None
    subset: str | None = None
    train_split: str = "train"
    validation_splits: tuple[str, ...] = ("validation", "test", "train")  # the first that exists is used
    generate: Callable[[int], Iterator[Row]] | None = None
    deduplicated_in: tuple[str, ...] = ()  # `train` or `validation`, where a row's copies are left out
    generate_pairs: Callable[[int], Iterator[Row]] | None = None


_GSM8K = Format("question", "answer", "openai/gsm8k", "main", validation_splits=("test",))
_DAPO = "prompt", "reward_model.ground_truth"
NAMED = {
    "GSM8K": _GSM8K,
    "gsm8k": _GSM8K,
    "OpenMathInstruct-2": Format(
        "problem", "expected_answer", "nvidia/OpenMathInstruct-2", None, "train_1M", ("train_1M",)
    ),
    # The Hub holds each of these 100 and 32 times. In validation, AIME's copies make the accuracy avg@32.
    "DAPOMath17K": Format(*_DAPO, "BytedTsinghua-SIA/DAPO-Math-17k", deduplicated_in=("train", "validation")),
    "DAPOMathAIME2024": Format(*_DAPO, "BytedTsinghua-SIA/AIME-2024", deduplicated_in=("train",)),
    "DeepScaler": Format("problem", "answer", "agentica-org/DeepScaleR-Preview-Dataset"),
    "AIME2024": Format("problem", "answer", "HuggingFaceH4/aime_2024"),
    "Sums": Format("input", "output", generate=generated.sums),
    "CommonestLetter": Format(
        "input", "output", generate=generated.commonest_letter, generate_pairs=generated.commonest_letter_pairs
    ),
    "SecretLetter": Format("input", "output", generate=generated.secret_letter),
    "Products": Format("input", "output", generate=generated.products),
    "CalculatorChats": Format("messages", None, generate=calculator_chats),
    "squad": Format("question", "answers.text", "rajpurkar/squad"),
    "tulu3_sft_mixture": Format("messages", None, "allenai/tulu-3-sft-mixture"),
    "HelpSteer3": Format("context", None, "nvidia/HelpSteer3", "preference"),
    "Tulu3Preference": Format("prompt", None, "allenai/llama-3.1-tulu-3-8b-preference-mixture"),
}


def format_of(source: DatasetConfig, key: str = "data") -> Format:
    if source.dataset_name == GYM:
        return Format("question", "answer", generate=partial(gym.rows, source, key))
    if source.dataset_name == "Seeds":
        return Format("input", None, generate=partial(generated.seeds, source.size, key.startswith("data.validation")))
    return NAMED.get(source.dataset_name) or Format(source.input_key, source.output_key)


def prompt_columns(source: DatasetConfig) -> list[str]:
    """The prompt column's possible names. A recipe may inherit a data set's name but give a file with `input`."""
    return list(dict.fromkeys([format_of(source).prompt, *["input"] * (source.dataset_name in NAMED), "messages"]))


def gold_columns(source: DatasetConfig) -> list[str]:
    return list(dict.fromkeys(filter(None, [format_of(source).gold, "output" * (source.dataset_name in NAMED)])))


def batches_of(
    source: DatasetConfig, key: str, seed: int, wanted: Sequence[str], pairs: bool = False
) -> Iterator[Batch]:
    """`key` is the data set's key in the recipe. A header is known by one of the `wanted` columns."""
    batches = _stored(source, key, seed, wanted, pairs)
    if key.split(".")[1] in format_of(source).deduplicated_in:
        batches = _without_copies(batches, source, wanted)
    return between(batches, 0, source.max_samples) if source.max_samples else batches


def _without_copies(batches: Iterator[Batch], source: DatasetConfig, wanted: Sequence[str]) -> Iterator[Batch]:
    """A copy has the same prompt and gold, whatever its id."""
    seen = set[int]()
    for batch in batches:
        new = []
        columns = Columns.of(batch, wanted, gold_columns(source))
        others = [column for name in wanted[1:] if (column := find_column([name], batch.names))]
        for index, values in enumerate(zip(*columns.values(batch.column), *map(batch.column, others), strict=True)):
            if (content := hash(repr(values))) not in seen:
                seen.add(content)
                new.append(index)
        if new:
            yield batch.take(new)


def _stored(source: DatasetConfig, key: str, seed: int, wanted: Sequence[str], pairs: bool) -> Iterator[Batch]:
    form, name = format_of(source, key), source.data_path
    if name is None and (generate := form.generate_pairs if pairs else form.generate):
        _refuse_hub_keys(source, key)
        return batched_rows(map(json.dumps, generate(seed)), source.task or source.dataset_name)
    if name is not None and not (path := locate(name)).is_dir():
        found = in_natural_order(files_at(name))
        if files := readable(found, name):
            _refuse_hub_keys(source, key)
            return (batch for file in files for batch in read_batches(Path(file), file, wanted))
        if found or path.exists():
            texts, compressions = ", ".join(TEXT_SUFFIXES), ", ".join(COMPRESSIONS)
            remedy = f"Save it as {texts}, .parquet or .xlsx. Text may be compressed, as {compressions}."
            raise refuse(f"{key}.data_path", "Its format is unknown.", remedy)
        if is_data_file(name) or is_glob(name) or not may_be_on_the_hub(name):
            raise refuse(f"{key}.data_path", f"There is no file {name}.", "Give a path from the folder you run in.")
    usual = form.validation_splits if key.startswith("data.validation") else (form.train_split,)
    repository = HubDataset(name or str(form.hub_name), source.subset or form.subset, key, wanted)
    return repository.batches([source.split] if source.split else usual)


def _refuse_hub_keys(source: DatasetConfig, key: str) -> None:
    if source.split or source.subset:
        name = "split" if source.split else "subset"
        raise refuse(f"{key}.{name}", f"Only a folder or a data set on the Hub has a {name}.", "Set it to null.")
