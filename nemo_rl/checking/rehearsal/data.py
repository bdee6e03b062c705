"""A miniature's data: the first rows of each data set, or generated ones where those are not on this machine."""

from nemo_rl.checking.rehearsal.changes import Miniature
from nemo_rl.config import Config
from nemo_rl.config.paths import files_at, locate
from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.sources import format_of
from nemo_rl.data.templates import PromptTemplate

ROWS = 256
# These say where the real rows are, and which columns they have.
_OF_THE_REAL_ROWS = (
    "data_path split subset input_key output_key chat_key system_key tool_key prompt_key chosen_key rejected_key"
)


def shrink_data(miniature: Miniature, offline: bool) -> None:
    real = miniature.real
    generated = "pairs of letters" if real.row_kind == "pairs" else "sums"
    for use in ("train", "validation"):
        entries = []
        for key, source in real.data.sources(use):
            rows = min(source.max_samples or ROWS + source.num_shots, ROWS + source.num_shots)
            path = source.data_path
            is_here = files_at(path) or locate(path).is_dir() if path else format_of(source).generate
            if offline and not is_here:
                miniature.replaced.append(f"{key}, {source.data_path or source.dataset_name}: generated {generated}.")
                source = _stand_in(real, source, key, validates=use == "validation")
            entries.append(source.model_dump(exclude={"env_name"} if real.offline else None) | {"max_samples": rows})
        miniature.changes[f"data.{use}"] = entries
    miniature.replaced.append(f"Only the first {ROWS} rows of a data set are read; `check --data` reads all.")


def _stand_in(config: Config, source: DatasetConfig, key: str, validates: bool) -> DatasetConfig:
    """Training leaves out validation's prompts, so the two get different ones."""
    fresh = {name: DatasetConfig.model_fields[name].default for name in _OF_THE_REAL_ROWS.split()}
    if PromptTemplate.of(source, key).columns:
        fresh |= dict.fromkeys(["prompt_file", "prompt_template"])
    if config.row_kind == "pairs":
        fresh |= {"dataset_name": "CommonestLetter", "seed": config.loop.seed + validates}
    else:
        fresh["dataset_name"] = "Products" if validates else "Sums"
    return source.model_copy(update=fresh)
