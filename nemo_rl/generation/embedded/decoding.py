"""The embedded engine's sampling loop. It computes a prompt once for its group, and drops rows as they finish."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, TopKLogitsWarper, TopPLogitsWarper

from nemo_rl.generation.engine import EngineSpec
from nemo_rl.planning.engine_memory import PREFILL_TOKENS
from nemo_rl.records.sampling import Completion, Request, Sampling
from nemo_rl.records.trajectory import FinishReason, Floats, Routes, Tokens

_SCORED_AT_ONCE = 1024


@dataclass(eq=False)
class _Row:
    request: Request
    random: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    routes: list[Routes] = field(default_factory=list)
    finish_reason: FinishReason = "length"

    def completion(self, version: int, spec: EngineSpec) -> Completion:
        tokens, logprobs = np.array(self.tokens, np.int32), np.array(self.logprobs, np.float32)
        routes = np.concatenate(self.routes) if self.routes else None
        return Completion(tokens, logprobs, self.finish_reason, version, routes, spec.text_of(tokens))


class Decoder:
    def __init__(self, model: Any, spec: EngineSpec) -> None:
        self._model, self._spec = model, spec
        self._choices: dict[Any, Tensor] = {}  # of the latest pass, layer by layer
        for name, module in model.named_modules() if spec.returns_routes else ():
            if name.endswith(".mlp.experts"):
                module.register_forward_pre_hook(lambda experts, inputs: self._choices.update({experts: inputs[1]}))

    @torch.no_grad()
    def complete(self, requests: Sequence[Request], version: int) -> list[list[Completion]]:
        groups = [[_Row(request, np.random.default_rng(seed)) for seed in request.seeds] for request in requests]
        for rows in self._batches([row for group in groups for row in group]):
            self._decode(rows)
        return [[row.completion(version, self._spec) for row in group] for group in groups]

    @torch.no_grad()
    def score(self, tokens: Tokens) -> Floats:
        ids = torch.tensor(tokens, dtype=torch.long, device=self._model.device)
        hidden = self._model.model(ids[None, :-1], use_cache=False).last_hidden_state[0]
        chunks = zip(hidden.split(_SCORED_AT_ONCE), ids[1:].split(_SCORED_AT_ONCE), strict=True)
        losses = [
            F.cross_entropy(self._model.lm_head(rows).float(), targets, reduction="none") for rows, targets in chunks
        ]
        return torch.cat(losses).neg().cpu().numpy()

    def _batches(self, rows: list[_Row]) -> Iterator[list[_Row]]:
        batch: list[_Row] = []
        prompts = 0
        for row in sorted(rows, key=lambda row: len(row.request.prompt)):
            is_new = not batch or batch[-1].request is not row.request
            too_wide = is_new and (prompts + 1) * len(row.request.prompt) > PREFILL_TOKENS
            if batch and (
                too_wide or len(batch) == self._spec.batch_size or batch[0].request.sampling != row.request.sampling
            ):
                yield batch
                batch, prompts, is_new = [], 0, True
            batch.append(row)
            prompts += is_new
        if batch:
            yield batch

    def _decode(self, rows: list[_Row]) -> None:
        device, sampling = self._model.device, rows[0].request.sampling
        requests = list(dict.fromkeys(row.request for row in rows))
        width = max(len(request.prompt) for request in requests)
        ids = torch.tensor(np.stack([np.pad(r.prompt, (width - len(r.prompt), 0)) for r in requests]), device=device)
        mask = torch.tensor([[0] * (width - len(r.prompt)) + [1] * len(r.prompt) for r in requests], device=device)
        cache = DynamicCache(config=self._model.config)
        logits = self._forward(ids.long(), mask, cache)

        owners = [requests.index(row.request) for row in rows]
        if (routes := self._routes(len(requests))) is not None:
            for row, owner in zip(rows, owners, strict=True):
                row.routes.append(routes[owner, width - len(row.request.prompt) :])
        copies = torch.tensor(owners, device=device)
        cache.batch_select_indices(copies)
        logits, mask = logits[copies], mask[copies]
        while True:
            tokens, logprobs = sample(logits, sampling, [row.random.random() for row in rows])
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                row.tokens.append(token)
                row.logprobs.append(logprob)
            live = [index for index, row in enumerate(rows) if not self._finishes(row)]
            if not live:
                return
            if len(live) < len(rows):
                kept = torch.tensor(live, device=device)
                cache.batch_select_indices(kept)
                rows, tokens, mask = [rows[index] for index in live], tokens[kept], mask[kept]
            mask = F.pad(mask, (0, 1), value=1)
            logits = self._forward(tokens[:, None], mask, cache)
            if (routes := self._routes(len(rows))) is not None:
                for row, own in zip(rows, routes, strict=True):
                    row.routes.append(own)

    def _routes(self, sequences: int) -> Routes | None:
        """Of the latest pass, with a first axis for its sequences."""
        if not (self._choices and (experts := self._spec.model.architecture.experts)):
            return None
        choices = torch.stack(list(self._choices.values()), 1).unflatten(0, (sequences, -1))
        return choices.cpu().numpy().astype(np.min_scalar_type(experts.count - 1))

    def _forward(self, ids: Tensor, mask: Tensor, cache: Any) -> Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        # The cache goes by position, as its keyword differs between versions of transformers.
        logits: Tensor = self._model(ids, mask, positions, cache, use_cache=True, logits_to_keep=1).logits
        return logits[:, -1].float()

    def _finishes(self, row: _Row) -> bool:
        strings = self._spec.config.stop_strings or ()
        # A character is at most four bytes, and so at most four tokens.
        tail = self._spec.tokenizer.decode(row.tokens[-4 * max(map(len, strings)) :]) if strings else ""
        stops = row.tokens[-1] in self._spec.stop_tokens or any(string in tail for string in strings)
        if stops and not row.request.ignores_stops:
            row.finish_reason = "stop"
        return row.finish_reason == "stop" or len(row.tokens) >= row.request.max_new_tokens


def sample(logits: Tensor, sampling: Sampling, uniforms: list[float]) -> tuple[Tensor, Tensor]:
    """Each row's token and its log-probability, by inverting the row's distribution at its own uniform."""
    if not sampling.temperature:
        logprobs, tokens = logits.log_softmax(1).max(1)
        return tokens, logprobs
    logits = logits / sampling.temperature
    if sampling.top_k is not None:
        logits = TopKLogitsWarper(sampling.top_k)(None, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(None, logits)
    logprobs = logits.log_softmax(1)
    cumulative = logprobs.exp().cumsum(1, dtype=torch.float64)
    points = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, points, right=True).clamp(max=logits.shape[1] - 1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]
