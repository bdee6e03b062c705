from typing import Annotated

from pydantic import Field

from nemo_rl.config.schema.section import Section

DELTA_REFIT = "policy.generation.delta_refit"


class DeltaRefitConfig(Section):
    enabled: bool = False
    """Send only the elements that changed since the last refit. Both sides keep the weights in host memory."""
    shared_dir: Annotated[str, Field(min_length=1)] | None = None
    """The weights travel through this folder, which policy and engines both reach. Null: over NCCL or Gloo."""

    @property
    def folder(self) -> str | None:
        return self.shared_dir if self.enabled else None
