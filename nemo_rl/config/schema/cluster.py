from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.config.schema.section import Section, inert


class ClusterConfig(Section):
    num_nodes: PositiveInt = Field(default=1, le=16_384)
    """More than one needs a running Ray cluster."""
    gpus_per_node: NonNegativeInt = Field(default=1, le=128)
    """0 trains on CPU ranks."""
    ranks_per_gpu: PositiveInt = Field(default=1, le=16)
    """Above 1, each GPU stands in for so many, to try a layout on too few. It is slow, and they divide its memory."""
    cpu_ranks: PositiveInt = Field(default=1, le=16_384)
    """Policy ranks when there are no GPUs."""
    in_process: bool = False
    """Run one CPU rank, the embedded engine and the rewards in the driver, so that `breakpoint()` works in them."""
    timeout_s: PositiveFloat = 7200
    """A worker that takes longer over one call counts as hung."""
    heartbeat_timeout_s: PositiveFloat = 600
    """So does one whose process gives no sign of life for this long, busy or not."""
    max_engine_restarts: NonNegativeInt = 8
    """Times that an engine replica which died or hung is replaced, in one job."""
    max_policy_restarts: NonNegativeInt = 3
    """Times that the run goes back to its last checkpoint after a policy rank died or hung, in one job."""
    segment_size: PositiveInt | None = None
    """Nodes to keep in one NVLink domain: `nemo-rl submit` passes it to `sbatch --segment`."""

    master_port_range_low: Any = inert("free ports are chosen by the system")
    master_port_range_high: Any = inert("free ports are chosen by the system")

    @property
    def ranks_per_node(self) -> int:
        """0 without GPUs."""
        return self.gpus_per_node * self.ranks_per_gpu
