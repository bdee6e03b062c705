"""What the policy gives a loss, and what it wants back."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Targets:
    """The targets of one micro-batch. A sample is never split between two."""

    logprobs: Tensor  # [targets]: under the distribution that is sampled
    unfiltered_logprobs: Tensor  # [targets]: the same without top-k and top-p
    columns: dict[str, Tensor]  # each [targets]
    owners: Tensor  # [targets]: which sample
    samples: int
    mtp_logprobs: Tensor | None = None  # of the targets that have two tokens before them, predicted from the first
    teacher_kl: Tensor | None = None  # [targets]: the divergence from each sample's lesson

    def sample_sum(self, values: Tensor) -> Tensor:
        """[targets]: for each, the sum over its sample."""
        return values.new_zeros(self.samples).index_add(0, self.owners, values)[self.owners]


# The loss holds its own global denominators, so its values add up over micro-batches and ranks.
# So do the statistics, but for those whose names end in _min or _max.
Loss = Callable[[Targets], tuple[Tensor, dict[str, Tensor]]]
