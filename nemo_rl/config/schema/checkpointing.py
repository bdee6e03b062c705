import math
import re
from collections.abc import Container, Mapping
from typing import Any

from pydantic import PositiveInt, field_validator

from nemo_rl.config.schema.section import Section, inert, with_known_home

_MEANS = ("val:accuracy", "val:reward")
_EXPORT = "`nemo-rl export` writes Hugging Face files"


class CheckpointingConfig(Section):
    is_optional = True

    enabled: bool = True
    """Save checkpoints, and resume from the newest complete one in `checkpoint_dir`."""
    checkpoint_dir: str = "results/grpo"
    """This folder holds the checkpoints of one experiment. A different experiment that names it is refused."""
    allowed_changes: tuple[str, ...] = ()
    """A resumed run may change these keys or sections, such as `data`, although they define the experiment."""
    resume_from: str | None = None
    """Start a new run, a [branch](checkpoints.md#branching), from this `step_N` folder of another run, or from the
    newest checkpoint in this `checkpoint_dir`. Once the branch has a checkpoint of its own, it resumes from that."""
    resume_from_best: bool = False
    """If `resume_from` names a `checkpoint_dir`, take the best checkpoint by that run's `metric_name`."""
    resume_optimizer: bool = True
    """A branch takes over its parent's optimizer state. With false, it starts with a new one."""
    resume_data_position: bool = True
    """A branch goes on at its parent's place in the data. With false, or with other data, it starts at the first
    prompt."""
    save_period: PositiveInt = 10
    """Save every this many steps. A run's last finished step is always saved."""
    save_optimizer: bool = True
    """Save the optimizer's state too. Without it, a resumed run starts with a new optimizer state."""
    keep_top_k: PositiveInt | None = 3
    """Keep this many of the best checkpoints, and the latest one. Null keeps all of them."""
    metric_name: str | None = "val:accuracy"
    """This metric ranks checkpoints, and is written as `val:NAME` or `train:NAME`, such as
    `val:dataset/aime/accuracy`. Null ranks them by step. If the rewards give no accuracy, `val:reward` is used in
    place of `val:accuracy`."""
    higher_is_better: bool = True
    """A checkpoint with a higher `metric_name` ranks higher. Set this to false for a loss or an error."""
    checkpoint_must_save_by: str | None = None
    """The run saves and exits before this much time, written `"DD:HH:MM:SS"`, has passed since the job started."""

    model_save_format: Any = inert(_EXPORT)
    save_consolidated: Any = inert(_EXPORT)
    branched_from: Any = inert("a branch's note of its parent")

    @field_validator("resume_from")
    @classmethod
    def _is_a_path(cls, name: str | None) -> str | None:
        if name == "":
            raise ValueError("It is empty. Name a folder, or write null")
        return name and with_known_home(name)

    @field_validator("metric_name")
    @classmethod
    def _names_a_metric(cls, name: str | None) -> str | None:
        name = "val:reward" if name == "val_reward" else name  # its older name
        name = "val:loss" if name == "val:validation-default_loss" else name  # NeMo-RL's name in DPO and reward models
        if name is not None and not re.fullmatch(r"(train|val):.+", name):
            raise ValueError("It should be val:NAME or train:NAME")
        return name

    @field_validator("checkpoint_must_save_by")
    @classmethod
    def _is_a_duration(cls, text: str | None) -> str | None:
        if text is not None and not re.fullmatch(r"\d+(:\d+){3}", text):
            raise ValueError('It should be "DD:HH:MM:SS", in quotes')
        return text

    @property
    def metric(self) -> str | None:
        """The ranking metric's name in metrics.jsonl."""
        return self.metric_name and self.metric_name.replace("val:", "validation:", 1).replace(":", "/", 1)

    def metric_among(self, names: Container[str]) -> str | None:
        """The name that ranks. Graded rewards have no accuracy; format 1 holds their mean under that name."""
        means = ("validation/accuracy", "validation/reward") if self.metric_name in _MEANS else ()
        return next((name for name in (self.metric, *means) if name and name in names), None)

    def score(self, metrics: Mapping[str, float]) -> float:
        """The ranking metric, or NaN."""
        return metrics[name] if (name := self.metric_among(metrics)) else math.nan

    @property
    def deadline_seconds(self) -> int | None:
        if self.checkpoint_must_save_by is None:
            return None
        parts = map(int, self.checkpoint_must_save_by.split(":"))
        return sum(part * unit for part, unit in zip(parts, (86_400, 3_600, 60, 1), strict=True))
