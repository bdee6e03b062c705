"""The model in exact mode: its choice of layers, and its head."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nemo_rl.kernels.tuning import LOGITS_AT_ONCE
from nemo_rl.planning.policy import PolicyLayout
from nemo_rl.policy.exact import kernels
from nemo_rl.policy.exact.gradients import differentiable
from nemo_rl.policy.exact.layers import ExactDecoderLayer, ExactNorm
from nemo_rl.policy.layers.decoder import DecoderLayer, LayerBuilder
from nemo_rl.policy.layers.head import HeadInputs
from nemo_rl.policy.layers.tokens import TokenBatch
from nemo_rl.policy.layers.transformer import Transformer
from nemo_rl.records.sampling import Sampling

_LOGITS_AT_ONCE = LOGITS_AT_ONCE // 4  # they are held in float32 too


class ExactTransformer(Transformer):
    """An MTP layer stays ordinary, since the sampler does not run it."""

    def __init__(self, builder: LayerBuilder, layout: PolicyLayout, stage: int, logprob_chunk: int | None) -> None:
        super().__init__(_ExactBuilder(**vars(builder)), layout, stage, logprob_chunk)

    def head_inputs(self, hidden: Tensor, batch: TokenBatch) -> HeadInputs:
        return _ExactHeadInputs(**vars(super().head_inputs(hidden, batch)))


class _ExactBuilder(LayerBuilder):
    def norm(self) -> nn.Module:
        return ExactNorm(self.model.hidden_size, self.model.norm_eps, of_sum=True)

    def build[Module: nn.Module](self, make: Callable[..., Module], *args: Any) -> Module:
        return super().build(ExactDecoderLayer if make is DecoderLayer else make, *args)  # type: ignore[arg-type]


class _ExactHeadInputs(HeadInputs):
    def logprobs(self, labels: np.ndarray, sampling: Sampling) -> Tensor:
        assert not sampling.filters
        return differentiable(partial(self._exact, labels, sampling), partial(super().logprobs, labels, sampling))

    def _exact(self, labels: np.ndarray, sampling: Sampling) -> Tensor:
        local_labels = self.batch.tensor(labels[self.local])
        out = self.states.new_empty(len(local_labels), 2, dtype=torch.float32)
        chunk = self.chunk or max(1, _LOGITS_AT_ONCE // len(self.head))
        for rows in (slice(start, start + chunk) for start in range(0, len(out), chunk)):
            logits = kernels.linear(self.states[rows], self.head)
            if sampling.temperature != 1:  # otherwise vLLM's sampler leaves them in bfloat16
                logits = kernels.scaled(logits, sampling.temperature)
            out[rows] = kernels.logprobs(logits, local_labels[rows])[:, None]
        return out
