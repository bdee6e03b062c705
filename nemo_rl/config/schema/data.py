from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationInfo, field_validator

from nemo_rl.config.schema.section import Section, follows, inert, only

DatasetName = Literal[
    "ResponseDataset", "GSM8K", "gsm8k", "OpenMathInstruct-2", "DAPOMath17K", "DAPOMathAIME2024", "DeepScaler",
    "AIME2024", "Sums", "CommonestLetter", "SecretLetter", "Products",
]  # fmt: skip
GENERATED = ("Sums", "CommonestLetter", "SecretLetter", "Products")


class DatasetConfig(Section):
    dataset_name: DatasetName = "ResponseDataset"
    data_path: str | None = None
    """A JSONL, JSON, CSV, Parquet or Excel file, a folder of them, or a Hub name. For a named data set, a copy."""
    split: str | None = None
    """Of a folder or a Hub data set. Null: the one that is meant for this use."""
    subset: str | None = None
    """Of a folder or a Hub data set."""
    input_key: str = "input"
    """ResponseDataset's column with the prompt, as text or as messages."""
    output_key: str | None = "output"
    """ResponseDataset's column with the gold answer. Null: it has none."""
    prompt_file: str | None = None
    """Text with one `{}`, where the prompt goes."""
    system_prompt_file: str | None = None
    max_samples: PositiveInt | None = None
    """Read only the first this many rows."""
    num_shots: NonNegativeInt = 0
    """The first this many rows become worked examples in front of every other row."""
    env_name: str = "math"
    weight: PositiveFloat | None = None
    """Its part in the training prompts, against the other data sets' weights. Null: its number of rows decides."""
    split_validation_size: float = Field(default=0, ge=0, lt=1)
    """The share of distinct prompts that is held out for validation."""
    seed: NonNegativeInt | None = None
    """Of that split, and of generated tasks. Null: `grpo.seed`."""

    processor: Any = only("math_hf_data_processor", "prompts are shaped by `prompt_file` and the chat template")


class DataConfig(Section):
    train: tuple[DatasetConfig, ...]
    """A data set or a list of them, each with the keys of `data.default`."""
    validation: tuple[DatasetConfig, ...] = ()
    """The same, or null."""
    default: DatasetConfig | None = None
    """Fills the gaps of every data set."""
    max_input_seq_length: PositiveInt = follows("policy.max_total_sequence_length", null_too=True)
    """A longer prompt is dropped and counted, as is one that leaves no room for a response."""
    shuffle: bool = True

    num_workers: Any = inert("prompts are tokenised as they are drawn")
    use_multiple_dataloader: Any = only(False, "the data sets of `data.train` are shuffled together")

    @field_validator("train", "validation", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name == "train" and not value:
            raise ValueError("It should name at least one data set")
        return () if value in (None, "None") else [value] if isinstance(value, dict) else value

    @property
    def environments(self) -> list[str]:
        return sorted({source.env_name for _, source in self.sources_in_use(trains=True)})

    def sources_in_use(self, trains: bool) -> list[tuple[str, DatasetConfig]]:
        """Scoring needs a training data set only if validation rows are split off it."""
        train = [(key, source) for key, source in self.sources("train") if trains or source.split_validation_size]
        return train + self.sources("validation")

    def sources(self, use: Literal["train", "validation"]) -> list[tuple[str, DatasetConfig]]:
        """Each data set with its gaps filled, and its key in the recipe."""
        sources, base = getattr(self, use), self.default or DatasetConfig()
        return [
            (f"data.{use}.{index}" if len(sources) > 1 else f"data.{use}", _filled(source, base))
            for index, source in enumerate(sources)
        ]


def _filled(source: DatasetConfig, base: DatasetConfig) -> DatasetConfig:
    """A recipe that names its own file may inherit a `dataset_name`, which says nothing about that file."""
    filled = base.model_copy(update=source.model_dump(exclude_unset=True))
    names_columns = (source.input_key, source.output_key) != ("input", "output")
    is_own = filled.data_path is not None and (names_columns or filled.dataset_name in GENERATED)
    return filled.model_copy(update={"dataset_name": "ResponseDataset"}) if is_own else filled
