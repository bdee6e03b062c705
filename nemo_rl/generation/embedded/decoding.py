"""The embedded engine's sampling loop. It prefills a group's prompt once, and drops sequences as they finish."""

import asyncio
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, TopKLogitsWarper, TopPLogitsWarper

from nemo_rl.generation.embedded.choices import ChoiceRecorder
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.records.replay import KeptSets, Replay
from nemo_rl.records.sampling import Completion, Request, Sampling
from nemo_rl.records.trajectory import FinishReason, Floats, Tokens

_SCORED_AT_ONCE = 1024


@dataclass(eq=False)
class SequenceState:
    request: Request
    random: np.random.Generator
    future: asyncio.Future[Completion]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)  # the version of the weights that sampled each token
    choices: list[Replay] = field(default_factory=list)  # one for each forward pass
    kept_sets: list[np.ndarray] = field(default_factory=list)

    @property
    def context(self) -> Tokens:
        prompt = self.request.prompt
        return np.concatenate([prompt, np.array(self.tokens, np.int32)]) if self.tokens else prompt

    def completion(self, reason: FinishReason, spec: EngineSpec) -> Completion:
        tokens, versions = np.array(self.tokens, np.int32), np.array(self.versions, np.int32)
        logprobs = np.array(self.logprobs, np.float32)
        kept_sets = KeptSets.of(self.kept_sets) if "kept_sets" in spec.replay_kinds else None
        replay = replace(Replay.joined(self.choices), kept_sets=kept_sets)
        return Completion(tokens, logprobs, reason, versions, replay, spec.text_of(tokens))


class Decoder:
    def __init__(self, model: Any, spec: EngineSpec) -> None:
        self._model = model
        self.spec = spec
        self.version = -1
        self.running = asyncio.Event()
        self.running.set()
        self._choices = ChoiceRecorder(model, spec)

    @torch.no_grad()
    def score(self, tokens: Tokens) -> Floats:
        ids = torch.tensor(tokens, dtype=torch.long, device=self._model.device)
        hidden = self._model.model(ids[None, :-1], use_cache=False).last_hidden_state[0]
        chunks = zip(hidden.split(_SCORED_AT_ONCE), ids[1:].split(_SCORED_AT_ONCE), strict=True)
        losses = [F.cross_entropy(self._model.lm_head(x).float(), labels, reduction="none") for x, labels in chunks]
        return torch.cat(losses).neg().cpu().numpy()

    async def decode(self, batch: list[SequenceState]) -> list[SequenceState]:
        """Completes each sequence as it ends. Returns those that a refit interrupted, which need a new prefill."""
        await self._yield_until_running()
        version, cache = self.version, DynamicCache(config=self._model.config)
        logits, mask = self._prefill(batch, cache)
        while True:
            tokens, logprobs, is_kept = sample(logits, batch[0].request.sampling, [s.random.random() for s in batch])
            if "kept_sets" in self.spec.replay_kinds:
                for sequence, kept_set in zip(batch, _kept_sets(is_kept, self.spec.max_kept_tokens), strict=True):
                    sequence.kept_sets.append(kept_set)
            for sequence, token, logprob in zip(batch, tokens.tolist(), logprobs.tolist(), strict=True):
                sequence.tokens.append(token)
                sequence.logprobs.append(logprob)
                sequence.versions.append(self.version)
                if not sequence.future.cancelled() and (reason := self._finish_reason(sequence)):
                    sequence.future.set_result(sequence.completion(reason, self.spec))
            live = [index for index, sequence in enumerate(batch) if not sequence.future.done()]
            if not live:
                return []
            if len(live) < len(batch):
                kept = torch.tensor(live, device=tokens.device)
                cache.reorder_cache(kept)
                batch, tokens, mask = [batch[index] for index in live], tokens[kept], mask[kept]
            await self._yield_until_running()
            if self.version != version and self.spec.asynchrony.recomputes_cache:
                return batch
            mask = F.pad(mask, (0, 1), value=1)
            logits = self._forward(tokens[:, None], mask, cache)
            for sequence, choices in zip(batch, self._choices.take(mask, 1), strict=True):
                sequence.choices.append(choices)

    async def _yield_until_running(self) -> None:
        await asyncio.sleep(0)
        await self.running.wait()

    def _prefill(self, batch: list[SequenceState], cache: Any) -> tuple[Tensor, Tensor]:
        """Each sequence's next-token logits, and its attention mask. Contexts are padded on the left."""
        device, contexts = self._model.device, [sequence.context for sequence in batch]
        distinct = {id(context): context for context in contexts}
        width = max(map(len, contexts))
        ids = torch.tensor(np.stack([np.pad(c, (width - len(c), 0)) for c in distinct.values()]), device=device)
        mask = torch.tensor([[0] * (width - len(c)) + [1] * len(c) for c in distinct.values()], device=device)
        logits = self._forward(ids.long(), mask, cache)

        sources = [list(distinct).index(id(context)) for context in contexts]
        choices = self._choices.take(mask, width)
        for sequence, source in zip(batch, sources, strict=True):
            recorded = sum(part.token_count for part in sequence.choices)
            sequence.choices.append(choices[source].at(slice(recorded, None)))
        copies = torch.tensor(sources, device=device)
        cache.reorder_cache(copies)
        return logits[copies], mask[copies]

    @torch.no_grad()
    def _forward(self, ids: Tensor, mask: Tensor, cache: Any) -> Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        # The cache is a positional argument, as its keyword differs between versions of transformers.
        return self._model(ids, mask, positions, cache, use_cache=True, logits_to_keep=1).logits[:, -1].float()

    def _finish_reason(self, sequence: SequenceState) -> FinishReason | None:
        strings = self.spec.stop_strings(sequence.request)
        # A character is at most four bytes, and so at most four tokens.
        tail = self.spec.tokenizer.decode(sequence.tokens[-4 * max(map(len, strings)) :]) if strings else ""
        if sequence.tokens[-1] in self.spec.end_tokens(sequence.request) or any(string in tail for string in strings):
            return "stop"
        return "length" if len(sequence.tokens) >= sequence.request.max_new_tokens else None


def sample(logits: Tensor, sampling: Sampling, uniforms: list[float]) -> tuple[Tensor, Tensor, Tensor]:
    """Inverse-CDF sampling, from one uniform number a sequence.

    Returns the tokens, their log-probabilities, and a mask of what top-k and top-p kept.
    """
    if not sampling.temperature:
        logprobs, tokens = logits.log_softmax(1).max(1)
        return tokens, logprobs, logits > -torch.inf
    logits = logits / sampling.temperature
    if sampling.top_k is not None:
        logits = TopKLogitsWarper(sampling.top_k)(None, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(None, logits)
    logprobs = logits.log_softmax(1)
    cumulative = logprobs.exp().cumsum(1, dtype=torch.float64)
    points = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, points, right=True).clamp(max=logits.shape[1] - 1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0], logits > -torch.inf


def _kept_sets(is_kept: Tensor, limit: int) -> list[np.ndarray]:
    """Each row's tokens, or none if there are more than `limit`."""
    is_kept = is_kept & (is_kept.sum(1, keepdim=True) <= limit)
    return np.split(is_kept.nonzero()[:, 1].cpu().numpy(), is_kept.sum(1).cumsum(0)[:-1].tolist())
