from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.config.schema.section import Section


class ClusterConfig(Section):
    num_nodes: PositiveInt = Field(default=1, le=16_384)
    """The run uses this many nodes. More than one needs a running Ray cluster."""
    gpus_per_node: NonNegativeInt = Field(default=1, le=128)
    """The run uses this many GPUs on each node. With 0, it trains on CPU ranks."""
    ranks_per_gpu: PositiveInt = Field(default=1, le=16)
    """This many ranks share each GPU and its memory. It is slow, and serves to try a layout on too few GPUs."""
    cpu_ranks: PositiveInt = Field(default=1, le=16_384)
    """The policy has this many ranks when there are no GPUs."""
    in_process: bool = False
    """Run one CPU rank, the embedded engine and the rewards in the driver, so that `breakpoint()` works in them."""
    timeout_s: PositiveFloat = 7200
    """A worker counts as hung when one call to it takes more than this many seconds."""
    heartbeat_timeout_s: PositiveFloat = 600
    """A worker, busy or idle, counts as hung when its process sends no heartbeat for this many seconds."""
    max_engine_restarts: NonNegativeInt = 8
    """One job replaces an engine replica that died or hung at most this many times."""
    max_policy_restarts: NonNegativeInt = 3
    """One job goes back to its last checkpoint at most this many times after a policy rank died or hung."""
    segment_size: PositiveInt | None = None
    """Keep this many nodes in one NVLink domain. `nemo-rl submit` passes the number to `sbatch --segment`."""

    @property
    def ranks_per_node(self) -> int:
        """The GPU ranks of one node, which is 0 without GPUs."""
        return self.gpus_per_node * self.ranks_per_gpu
