from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationInfo, field_validator

from nemo_rl.config.schema.data_names import MAX_NAME, distinct_names, fit_for_a_metric
from nemo_rl.config.schema.section import Section, follows, inert, only

DatasetName = Literal[
    "ResponseDataset", "GSM8K", "gsm8k", "OpenMathInstruct-2", "DAPOMath17K", "DAPOMathAIME2024", "DeepScaler",
    "AIME2024", "Sums", "CommonestLetter", "SecretLetter", "Products", "openai_format", "squad", "tulu3_sft_mixture",
    "BinaryPreferenceDataset", "PreferenceDataset", "HelpSteer3", "Tulu3Preference", "ReasoningGym",
    "CalculatorChats", "Seeds",
]  # fmt: skip
GYM = "ReasoningGym"
GENERATED = ("Sums", "CommonestLetter", "SecretLetter", "Products", "CalculatorChats", "Seeds", GYM)
ANY_FILE = ("ResponseDataset", "openai_format", "BinaryPreferenceDataset", "PreferenceDataset")

Kind = Literal["prompts", "conversations", "pairs"]  # of the rows that an algorithm trains on
# What a data set can be read as, unless that is prompts and conversations.
KINDS: dict[str, tuple[Kind, ...]] = {
    **dict.fromkeys(["ResponseDataset", "CommonestLetter"], ("prompts", "conversations", "pairs")),
    **dict.fromkeys(["openai_format", "squad", "tulu3_sft_mixture"], ("conversations",)),
    **dict.fromkeys(["BinaryPreferenceDataset", "PreferenceDataset", "HelpSteer3", "Tulu3Preference"], ("pairs",)),
    **dict.fromkeys([GYM, "Seeds"], ("prompts",)),
}
PROCESSORS: dict[str, Kind] = {
    "math_hf_data_processor": "prompts",
    "sft_processor": "conversations",
    "preference_preprocessor": "pairs",
}
_FILE_OF = {"prompt_template": "prompt_file", "system_prompt": "system_prompt_file"}
_GYM_TEMPLATE = "{}\n\nEnd with the final answer alone between <answer> and </answer>."


class DatasetConfig(Section):
    name: str | None = None
    """Metrics and samples call the data set this. Null takes `task`, the stem of `data_path`, or `dataset_name`."""
    dataset_name: DatasetName = "ResponseDataset"
    """This names a built-in data set. `ResponseDataset` reads your own data from `data_path`."""
    data_path: str | None = None
    """Read this JSONL, JSON, CSV, Parquet or Excel file, glob or folder of such files, or Hub data set. With a
    built-in `dataset_name`, the path names a copy of that data set."""
    split: str | None = None
    """Read this split of a folder or a Hub data set. Null takes its usual training or validation split."""
    subset: str | None = None
    """Read this subset (configuration) of a folder or a Hub data set."""
    task: str | None = None
    """`ReasoningGym` generates the rows of [this task](gyms.md#reasoning-gym), such as `countdown`."""
    task_options: dict[str, Any] = Field(default_factory=dict)
    """These are the task's own settings, such as its difficulty."""
    size: PositiveInt = 1000
    """`ReasoningGym` and `Seeds` generate this many rows."""
    input_key: str = "input"
    """`ResponseDataset` reads the prompt from this column, as text or as chat messages."""
    output_key: str | None = "output"
    """`ResponseDataset` reads the gold answer, or SFT's response, from this column. Null means that there is none."""
    chat_key: str = "messages"
    """SFT reads a whole [conversation](conversations.md) from this column."""
    tool_key: str | None = "tools"
    """A conversation's or a pair's tool schemas are in this column. Null reads none."""
    system_key: str | None = None
    """A conversation's or a pair's system message is in this column. Null takes `system` or `system_prompt`, if any."""
    prompt_key: str = "prompt"
    """A [preference pair](conversations.md#preference-pairs)'s prompt is in this column."""
    chosen_key: str = "chosen"
    """A pair's preferred response is in this column."""
    rejected_key: str = "rejected"
    """A pair's other response is in this column."""
    prompt_file: str | None = None
    """This text file is the [prompt template](data.md#prompt-templates). It holds one `{}`, where the prompt goes, or
    names columns, as in `{question}`."""
    prompt_template: str | None = None
    """This is the prompt template itself, in place of `prompt_file`."""
    system_prompt_file: str | None = None
    """The text of this file becomes the system message of each prompt."""
    system_prompt: str | None = None
    """This is the system message itself, in place of `system_prompt_file`."""
    max_samples: PositiveInt | None = None
    """Read only this many rows, from the start of the data set."""
    num_shots: NonNegativeInt = 0
    """This many rows, from the start of the data set, become few-shot examples in front of every other row."""
    env_name: str = "math"
    """This entry of `env` scores the responses to the data set's prompts."""
    weight: PositiveFloat | None = None
    """Training prompts come from the data sets in proportion to their weights. With null, their sizes decide."""
    split_validation_size: float = Field(default=0, ge=0, lt=1)
    """This fraction of the distinct prompts is held out for validation."""
    seed: NonNegativeInt | None = None
    """This seeds the validation split and generated tasks. Null means the run's seed."""
    processor: str | None = None
    """NeMo-RL's `math_hf_data_processor`, `sft_processor` and `preference_preprocessor` are accepted where they suit
    the algorithm, which decides how rows are read."""

    use_preserving_dataset: Any = inert("no row is ever filled with other rows' fields")

    def has_changed(self, name: str) -> bool:
        return bool(getattr(self, name) != DatasetConfig.model_fields[name].get_default(call_default_factory=True))

    @field_validator("processor")
    @classmethod
    def _known_processor(cls, name: str | None) -> str | None:
        if name is not None and name not in PROCESSORS:
            raise ValueError("Refused: prompts are shaped by `prompt_file` and the chat template")
        return name

    @field_validator(*_FILE_OF)
    @classmethod
    def _text_or_file(cls, text: str | None, info: ValidationInfo) -> str | None:
        if text is not None and (file := info.data.get(key := _FILE_OF[str(info.field_name)])):
            raise ValueError(f"It takes the place of {key}, which is {file}. Set {key} to null beside it")
        return text

    @field_validator("name")
    @classmethod
    def _fit_for_a_metric(cls, name: str | None) -> str | None:
        if name is not None and name != (fit := fit_for_a_metric(name) or "mine"):
            raise ValueError(f"It names metrics, so it has up to {MAX_NAME} letters, digits, `_.-`, such as {fit}")
        return name


class DataConfig(Section):
    train: tuple[DatasetConfig, ...]
    """Train on this data set or list of data sets. Each takes the keys of `data.default`."""
    validation: tuple[DatasetConfig, ...] = ()
    """Validate on this data set or list of data sets, if any. Each takes the keys of `data.default`."""
    default: DatasetConfig | None = None
    """These values apply to every data set that does not set them itself."""
    max_input_seq_length: PositiveInt = follows("policy.max_total_sequence_length", null_too=True)
    """A prompt, conversation or pair with more tokens is dropped and counted, as is a prompt that leaves no room for a
    response."""
    shuffle: bool = True
    """Shuffle the training prompts anew in each epoch."""
    add_bos: bool | None = None
    """True starts a conversation or a pair with the BOS token, if it has none. Null leaves that to the chat template,
    or to the tokenizer where there is no template."""
    add_eos: bool = True
    """End a trained turn with the EOS token, if the chat template does not end it with a stop token."""

    add_generation_prompt: Any = inert("the generation prompt is always context, and is never trained")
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

    @property
    def validation_sets(self) -> dict[str, DatasetConfig]:
        """By their names, which are distinct. Those split off training data come first."""
        return {str(source.name): source for _, source in self.sources_in_use(trains=False)}

    @property
    def validation_names(self) -> list[str]:
        return list(self.validation_sets)

    def sources_in_use(self, trains: bool) -> list[tuple[str, DatasetConfig]]:
        """Scoring needs a training data set only if validation rows are split off it."""
        train = [(key, source) for key, source in self.sources("train") if trains or source.split_validation_size]
        return train + self.sources("validation")

    def sources(self, use: Literal["train", "validation"]) -> list[tuple[str, DatasetConfig]]:
        """Each data set's key in the recipe, and its config with `data.default` and its name filled in."""
        train = self._by_key("train")
        split = {key: source for key, source in train.items() if source.split_validation_size}
        names = distinct_names(split | self._by_key("validation"))
        names |= distinct_names({key: train[key] for key in train if key not in split}, [names[key] for key in split])
        return [(key, source.model_copy(update={"name": names[key]})) for key, source in self._by_key(use).items()]

    def _by_key(self, use: str) -> dict[str, DatasetConfig]:
        sources, base = getattr(self, use), self.default or DatasetConfig()
        return {
            f"data.{use}.{index}" if len(sources) > 1 else f"data.{use}": _filled(source, base)
            for index, source in enumerate(sources)
        }


def _filled(source: DatasetConfig, base: DatasetConfig) -> DatasetConfig:
    """A recipe that names its own file may inherit a `dataset_name`, which says nothing about that file."""
    own = source.model_dump(exclude_unset=True)
    for keys in _FILE_OF.items():  # a data set's own text replaces the default's file, and its file the default's text
        if any(own.get(key) is not None for key in keys):
            own = dict.fromkeys(keys) | own
    filled = base.model_copy(update=own)
    names_columns = (source.input_key, source.output_key) != ("input", "output")
    is_users_file = filled.data_path is not None and (names_columns or filled.dataset_name in GENERATED)
    if is_users_file:
        return filled.model_copy(update={"dataset_name": "ResponseDataset"})
    if filled.dataset_name == GYM and filled.prompt_template is None and not filled.prompt_file:
        return filled.model_copy(update={"prompt_template": _GYM_TEMPLATE})
    return filled
