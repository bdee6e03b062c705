"""The model in exact mode: its choice of layers, and its head."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nemo_rl.errors import RunError
from nemo_rl.kernels.tuning import LOGITS_AT_ONCE
from nemo_rl.planning.policy import PolicyLayout
from nemo_rl.policy.exact import kernels
from nemo_rl.policy.exact.gradients import differentiable
from nemo_rl.policy.exact.layers import ExactDecoderLayer, ExactNorm
from nemo_rl.policy.layers.decoder import DecoderLayer, LayerBuilder
from nemo_rl.policy.layers.head import HeadInputs
from nemo_rl.policy.layers.tokens import TokenBatch
from nemo_rl.policy.layers.transformer import Transformer
from nemo_rl.records.replay import KeptSets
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
        return super().build(ExactDecoderLayer if make is DecoderLayer else make, *args)  # type: ignore[return-value]


class _ExactHeadInputs(HeadInputs):
    def logprobs(self, labels: np.ndarray, sampling: Sampling) -> Tensor:
        ordinary, sets = partial(super().logprobs, labels, sampling), self.batch.micro_batch.replay.kept_sets
        if not sampling.filters:
            return differentiable(partial(self._exact, labels, sampling.temperature, None), ordinary)
        if len(labels) and not (sets and sets.sizes.all()):
            raise RunError(
                "Exact mode needs the tokens that top-k and top-p kept, and a sampled token has no record of them.\n"
                "  Raise policy.sampling_replay.max_kept_tokens."
            )
        return differentiable(partial(self._exact, labels, sampling.temperature, sets), ordinary)

    def _exact(self, labels: np.ndarray, temperature: float, sets: KeptSets | None) -> Tensor:
        out = self.states.new_empty(len(self.local), 2, dtype=torch.float32)
        chunk = self.chunk or max(1, _LOGITS_AT_ONCE // len(self.head))
        for rows in (slice(start, start + chunk) for start in range(0, len(out), chunk)):
            chosen = self.batch.tensor(labels[self.local[rows]])
            logits = kernels.linear(self.states[rows], self.head)
            if temperature != 1 or sets:  # otherwise vLLM's sampler leaves them in bfloat16
                logits = kernels.scaled(logits, temperature)
            out[rows] = kernels.logprobs(logits, chosen)[:, None]
            if sets:
                out[rows, 0] = kernels.logprobs(self._only(sets.at(self.local[rows]), logits), chosen)
        return out

    def _only(self, sets: KeptSets, logits: Tensor) -> Tensor:
        kept = self.batch.tensor(np.arange(len(logits)).repeat(sets.sizes)), self.batch.tensor(sets.tokens).long()
        return torch.full_like(logits, -torch.inf).index_put_(kept, logits[kept])
