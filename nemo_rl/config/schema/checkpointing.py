import math
import re
from collections.abc import Mapping
from typing import Any

from pydantic import PositiveInt, field_validator

from nemo_rl.config.schema.section import Section, inert

VALIDATION_METRICS = ("accuracy", "reward", "pass_k", "avg_length")
_MEANS = ("val:accuracy", "val:reward")
_EXPORT = "`nemo-rl export` writes Hugging Face files"


class CheckpointingConfig(Section):
    is_optional = True

    enabled: bool = True
    """Save, and resume from the newest whole checkpoint in `checkpoint_dir`."""
    checkpoint_dir: str = "results/grpo"
    """It holds one experiment. Another one that names it is refused."""
    allowed_changes: tuple[str, ...] = ()
    """Keys or sections that a resume may change although they define the experiment, such as `data`."""
    save_period: PositiveInt = 10
    """In steps. A run's last finished step is always saved."""
    save_optimizer: bool = True
    """Without its state, a resumed run starts Adam afresh."""
    keep_top_k: PositiveInt | None = 3
    """Keep the best this many, and the latest. Null keeps all."""
    metric_name: str | None = "val:accuracy"
    """`val:` or `train:`, and the metric that ranks checkpoints. Null ranks them by step. Where there is no
    accuracy, `val:reward` stands in for it."""
    higher_is_better: bool = True
    checkpoint_must_save_by: str | None = None
    """`"DD:HH:MM:SS"` from the start of the job. The run saves and exits before then."""

    model_save_format: Any = inert(_EXPORT)
    save_consolidated: Any = inert(_EXPORT)

    @field_validator("metric_name")
    @classmethod
    def _names_a_metric(cls, name: str | None) -> str | None:
        name = "val:reward" if name == "val_reward" else name  # its older name
        if name is not None and not re.fullmatch(rf"train:.+|val:({'|'.join(VALIDATION_METRICS)})", name):
            refusal = "Refused: validation has no other metrics, such as NeMo Gym's. " * ("/" in name)
            raise ValueError(
                f"{refusal}It should be train:<metric>, or val: and one of {', '.join(VALIDATION_METRICS)}"
            )
        return name

    @field_validator("checkpoint_must_save_by")
    @classmethod
    def _is_a_duration(cls, text: str | None) -> str | None:
        if text is not None and not re.fullmatch(r"\d+(:\d+){3}", text):
            raise ValueError('It should be "DD:HH:MM:SS", in quotes')
        return text

    @property
    def metric(self) -> str | None:
        """As metrics.jsonl names it."""
        return self.metric_name and self.metric_name.replace("val:", "validation:", 1).replace(":", "/", 1)

    def score(self, metrics: Mapping[str, float]) -> float:
        """NaN without one. Graded rewards have no accuracy; format 1 holds their mean under that name."""
        names = ("validation/accuracy", "validation/reward") if self.metric_name in _MEANS else ()
        return next((metrics[name] for name in (self.metric, *names) if name and name in metrics), math.nan)

    @property
    def deadline_seconds(self) -> int | None:
        if self.checkpoint_must_save_by is None:
            return None
        parts = map(int, self.checkpoint_must_save_by.split(":"))
        return sum(part * unit for part, unit in zip(parts, (86_400, 3_600, 60, 1), strict=True))
