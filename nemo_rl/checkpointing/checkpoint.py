"""One checkpoint's folder, in NeMo-RL's layout, and the stored formats of its JSON files."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pydantic
import yaml

from nemo_rl.config.secrets import as_if_stored_now, revealed, with_digests
from nemo_rl.errors import UserError
from nemo_rl.files import write_whole
from nemo_rl.models.lora import Lora
from nemo_rl.tracking.stored import first_problem

FORMAT_VERSION = 2
# The prefixes of the optimizer's tensors. Muon's and SGD's momentum is stored as a first moment.
OPTIMIZER_STATE = "optimizer.param.", "optimizer.exp_avg.", "optimizer.exp_avg_sq."
MASTER, FIRST_MOMENT, SECOND_MOMENT = OPTIMIZER_STATE
MOMENTS = FIRST_MOMENT, SECOND_MOMENT

HOW_TO_CARRY_OVER = (
    "To carry its weights over, run NeMo-RL's examples/converters/convert_megatron_to_hf.py on a step's "
    "policy/weights/iter_0000000, name the result as policy.model_name, and choose a new checkpointing.checkpoint_dir."
)


class DamagedCheckpoint(UserError):
    """A resuming run skips a damaged checkpoint. A command that was given that very checkpoint refuses it."""


@pydantic.dataclasses.dataclass(frozen=True, config={"extra": "forbid"})
class Progress:
    """The stored format of training_info.json. It has no RNG state: a prompt's position in the data seeds sampling."""

    total_steps: int = 0
    consumed_samples: int = 0  # prompts read, over all epochs
    current_epoch: int = 0
    total_valid_tokens: int = 0
    optimizer_updates: int = 0  # 0 also when the optimizer's state was not saved
    metrics: dict[str, int | float] | None = None  # this step's, which rank the checkpoint
    is_complete: bool = True  # False until the step is logged, with its validation if one is due
    data: str | None = None  # the training data's fingerprint, which format 1 lacks
    validation: str | None = None  # the validation prompts' fingerprint
    run_id: str | None = None  # as in the log folder's run.json
    code: dict[str, str] | None = None  # the checksums of the user's Python files, by name


def lora_to_json(lora: Lora) -> dict[str, Any]:
    """The stored format of adapter.json, and of `lora` in the server's checkpoint.json."""
    size = {"rank": lora.rank, "alpha": lora.alpha, "shared_outer": lora.shared_outer}
    return size | {"targets": sorted(lora.targets), "unties": lora.unties}


def lora_from_json(keys: dict[str, Any]) -> Lora:
    return Lora(keys["rank"], keys["alpha"], keys["shared_outer"], frozenset(keys["targets"]), keys["unties"])


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    model_family: str | None = None  # the user's function, for an export, which has no recipe

    @property
    def tensors(self) -> Path:
        """The folder of tensors. A weight has its Hugging Face name, and its optimizer state adds a prefix."""
        return self.folder / "policy" / "weights" / "iter_0000000"

    @property
    def critic_tensors(self) -> Path:
        """The same for the critic, which only a PPO run has."""
        return self.folder / "value" / "weights" / "iter_0000000"

    @property
    def model_files(self) -> Path:
        """The folder of the model's config and tokenizer."""
        return self.folder / "policy" / "tokenizer"

    def write_state(self, progress: Progress, settings: dict[str, Any]) -> None:
        (self.folder / "config.yaml").write_text(yaml.safe_dump(with_digests(settings), sort_keys=False))
        self.write_progress(progress)

    def write_progress(self, progress: Progress) -> None:
        """The file is replaced atomically, since the checkpoint may already be committed."""
        info = {"format_version": FORMAT_VERSION, "current_step": progress.total_steps, **asdict(progress)}
        write_whole(self.folder / "training_info.json", json.dumps(info, indent=2).encode())

    def lora(self) -> Lora | None:
        """None if the checkpoint holds a whole model."""
        if not (self.settings().get("policy", {}).get("megatron_cfg", {}).get("peft") or {}).get("enabled"):
            return None
        with _reading(self.folder / "adapter.json") as content:
            return lora_from_json(json.loads(content))

    def is_foreign(self) -> bool:
        """Whether NVIDIA's NeMo-RL wrote this folder, or began to."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            if "format_version" not in json.loads((self.folder / "training_info.json").read_bytes()):
                return True
        return any(self.folder.glob("train_dataloader*.pt"))

    def progress(self) -> Progress:
        with _reading(self.folder / "training_info.json") as content:
            info = json.loads(content)
            if self.is_foreign():
                cause = f"{self.folder} was written by NVIDIA's NeMo-RL, and is left as it is."
                raise UserError(f"{cause}\n  {HOW_TO_CARRY_OVER}")
            if (version := info.pop("format_version")) > FORMAT_VERSION:
                cause = f"{self.folder} has format {version}, and this release reads {FORMAT_VERSION}."
                raise UserError(f"{cause}\n  Upgrade.")
            del info["current_step"]
            return Progress(**info)

    def settings(self) -> dict[str, Any]:
        with _reading(self.folder / "config.yaml") as content:
            return as_if_stored_now(dict(yaml.safe_load(content)))

    def base_name(self) -> str:
        """The name of the model that the run started from."""
        where = f"{self.folder}/config.yaml: policy.model_name"
        return revealed(self.settings()["policy"]["model_name"], where, "name the model with --base")

    def hf_config(self) -> dict[str, Any]:
        with _reading(self.model_files / "config.json") as content:
            return dict(json.loads(content))


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[bytes]:
    """Yields the file's content. A failure to read or parse it becomes `DamagedCheckpoint`."""
    try:
        yield file.read_bytes()
    except yaml.YAMLError:  # its message quotes the file, which may hold a secret
        raise DamagedCheckpoint(f"{file} cannot be read") from None
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        cause = first_problem(error) if isinstance(error, pydantic.ValidationError) else error
        raise DamagedCheckpoint(f"{file} cannot be read ({cause})") from None
