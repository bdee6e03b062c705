"""Keys of `data` that do not go together, or that do not suit the kind of rows that the algorithm trains on."""

from collections.abc import Iterator

from nemo_rl.config.paths import locate
from nemo_rl.config.problems import Problem, RecipeError
from nemo_rl.config.schema.data import ANY_FILE, GYM, KINDS, PROCESSORS, DataConfig, DatasetConfig, Kind

_NOUNS = {"prompts": "prompts for RL", "conversations": "conversations for SFT", "pairs": "preference pairs"}
_ONLY_FOR = {"task": (GYM,), "task_options": (GYM,), "size": (GYM, "Seeds")}
_KEYS: dict[str, tuple[Kind, ...]] = {
    "env_name": ("prompts",),
    "num_shots": ("prompts",),
    "input_key": ("prompts", "conversations"),
    "output_key": ("prompts", "conversations"),
    "chat_key": ("conversations",),
    "tool_key": ("conversations", "pairs"),
    "system_key": ("conversations", "pairs"),
    "prompt_key": ("pairs",),
    "chosen_key": ("pairs",),
    "rejected_key": ("pairs",),
}


def data_problems(data: DataConfig, kind: Kind) -> Iterator[Problem]:
    for (key, source), as_written in zip(data.sources_in_use(trains=True), data.train + data.validation, strict=True):
        yield from _of_another_kind(source, key, kind)
        if source.dataset_name in ANY_FILE and source.data_path is None:
            yield Problem(f"{key}.data_path", f"{source.dataset_name} reads a file.", f"Set {key}.data_path.", (key,))
        if source.dataset_name == GYM and not source.task:
            yield Problem(f"{key}.task", f"{GYM} needs a task.", f"Set {key}.task, such as to countdown.", (key,))
        for name in sorted(_unused_keys(source, key, kind) & as_written.model_fields_set):
            cause = f"It has no meaning for {source.dataset_name} as {key}."
            owners = " and ".join(_ONLY_FOR.get(name, ()))
            hint = f"It is for {owners}." if owners else "ResponseDataset reads columns of your choice."
            yield Problem(f"{key}.{name}", cause, f"Remove it. {hint}")
        for name in ("prompt_file", "system_prompt_file"):
            if (file := getattr(source, name)) and not locate(file).is_file():
                remedy = "Give a path from the folder that you run in, or null."
                yield Problem(f"{key}.{name}", f"There is no file {file}.", remedy, (f"data.default.{name}",))
    weighted = [key for key, source in data.sources("train") if source.weight]
    for key, source in data.sources("train"):
        if weighted and not source.weight:
            yield Problem(f"{key}.weight", f"{weighted[0]} has a weight, and this has none.", "Give each its own.")


def require_kind(source: DatasetConfig, key: str, kind: Kind) -> None:
    if problems := list(_of_another_kind(source, key, kind)):
        raise RecipeError(problems)


def _of_another_kind(source: DatasetConfig, key: str, kind: Kind) -> Iterator[Problem]:
    suits = {name: kinds for name, kinds in _KEYS.items() if source.has_changed(name)}
    suits["dataset_name"] = KINDS.get(source.dataset_name, ("prompts", "conversations"))
    suits["processor"] = (PROCESSORS.get(source.processor or "", kind),)
    for name, kinds in suits.items():
        if kind not in kinds:
            cause = f"Refused: it is for {' and '.join(map(_NOUNS.__getitem__, kinds))}, and not for {_NOUNS[kind]}."
            remedy = "Name another, or ResponseDataset for a file." if name == "dataset_name" else "Remove it."
            yield Problem(f"{key}.{name}", cause, remedy, (f"data.default.{name}",))


def _unused_keys(source: DatasetConfig, key: str, kind: Kind) -> set[str]:
    has_own_columns = kind == "prompts" and source.dataset_name != "ResponseDataset"
    columns = ("input_key", "output_key") if has_own_columns else ()
    training_only = ("split_validation_size", "weight") if "validation" in key else ()
    of_others = tuple(name for name, owners in _ONLY_FOR.items() if source.dataset_name not in owners)
    return set(filter(source.has_changed, columns + training_only + of_others))
