"""One checkpoint's folder, under NeMo-RL's layout."""

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from nemo_rl.config.secrets import as_if_stored_now, revealed, with_digests
from nemo_rl.errors import UserError
from nemo_rl.files import write_whole
from nemo_rl.models.lora import Lora

FORMAT_VERSION = 2
MASTER, FIRST_MOMENT, SECOND_MOMENT = OPTIMIZER_STATE = (
    "optimizer.param.",
    "optimizer.exp_avg.",
    "optimizer.exp_avg_sq.",
)
MOMENTS = FIRST_MOMENT, SECOND_MOMENT  # Muon's and SGD's momentum is stored as a first moment


HOW_TO_CARRY_OVER = (
    "To carry its weights over, run NeMo-RL's examples/converters/convert_megatron_to_hf.py on a step's "
    "policy/weights/iter_0000000, name the result as policy.model_name, and choose a new checkpointing.checkpoint_dir."
)


class DamagedCheckpoint(UserError):
    """A resuming run skips it. To a command that was given this very checkpoint, it is bad input."""


@dataclass(frozen=True)
class Progress:
    """training_info.json. Sampling is seeded by a prompt's place in the stream, so this is all that the driver has."""

    total_steps: int = 0
    consumed_samples: int = 0  # prompts drawn, over all epochs
    current_epoch: int = 0
    total_valid_tokens: int = 0
    optimizer_updates: int = 0  # 0 also when the optimizer's state was not saved
    metrics: dict[str, float] | None = None  # of this step, for ranking
    is_complete: bool = True  # False until the step is logged, with its validation if one is due
    data: str | None = None  # the training data's fingerprint, which format 1 lacks
    validation: str | None = None  # that of the validation prompts
    run_id: str | None = None  # as in the log folder's run.json


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @property
    def tensors(self) -> Path:
        """A weight is under its Hugging Face name, and its optimizer state under that name with a prefix."""
        return self.folder / "policy" / "weights" / "iter_0000000"

    @property
    def model_files(self) -> Path:
        """The model's config and its tokenizer."""
        return self.folder / "policy" / "tokenizer"

    def write_state(self, progress: Progress, settings: dict[str, Any]) -> None:
        (self.folder / "config.yaml").write_text(yaml.safe_dump(with_digests(settings), sort_keys=False))
        self.write_progress(progress)

    def write_progress(self, progress: Progress) -> None:
        """By a rename, since the checkpoint may already be committed."""
        info = {"format_version": FORMAT_VERSION, "current_step": progress.total_steps, **asdict(progress)}
        write_whole(self.folder / "training_info.json", json.dumps(info, indent=2).encode())

    def write_lora(self, lora: Lora) -> None:
        fields = {name: value for name, value in asdict(lora).items() if name != "merged"}
        (self.folder / "adapter.json").write_text(json.dumps(fields, indent=2, default=sorted))

    def lora(self) -> Lora | None:
        """None if the checkpoint holds a whole model."""
        if not (self.settings().get("policy", {}).get("megatron_cfg", {}).get("peft") or {}).get("enabled"):
            return None
        try:
            fields = json.loads((self.folder / "adapter.json").read_bytes())
            return Lora(**fields | {"targets": frozenset(fields["targets"])})
        except (OSError, ValueError, TypeError, KeyError):
            raise DamagedCheckpoint(f"{self.folder}/adapter.json cannot be read") from None

    def is_foreign(self) -> bool:
        """Whether NeMo-RL wrote it, or began to."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            if "format_version" not in json.loads((self.folder / "training_info.json").read_bytes()):
                return True
        return any(self.folder.glob("train_dataloader*.pt"))

    def progress(self) -> Progress:
        try:
            info = json.loads((self.folder / "training_info.json").read_bytes())
            if self.is_foreign():
                raise UserError(
                    f"{self.folder} was written by NVIDIA's NeMo-RL, and is left as it is.\n  {HOW_TO_CARRY_OVER}"
                )
            version = info.pop("format_version")
            if version > FORMAT_VERSION:
                raise UserError(
                    f"{self.folder} has format {version}, and this release reads {FORMAT_VERSION}.\n  Upgrade."
                )
            del info["current_step"]
            return Progress(**info)
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise DamagedCheckpoint(f"{self.folder}/training_info.json cannot be read ({error})") from None

    def settings(self) -> dict[str, Any]:
        try:
            return as_if_stored_now(dict(yaml.safe_load((self.folder / "config.yaml").read_bytes())))
        except (OSError, ValueError, TypeError, yaml.YAMLError):
            raise DamagedCheckpoint(f"{self.folder}/config.yaml cannot be read") from None

    def base_name(self) -> str:
        """Of the model that it was trained from."""
        place = f"{self.folder}/config.yaml: policy.model_name"
        return revealed(self.settings()["policy"]["model_name"], place, "name the model with --base")

    def hf_config(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.model_files / "config.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            raise DamagedCheckpoint(f"{self.model_files}/config.json cannot be read") from None
