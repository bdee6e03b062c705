"""The embedded engine's sampling loop. It computes a prompt once for its group, and drops rows as they finish."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, TopKLogitsWarper, TopPLogitsWarper

from nemo_rl.generation.engine import EngineSpec
from nemo_rl.records.sampling import Completion, Request, Sampling
from nemo_rl.records.trajectory import FinishReason, Floats, RoutedExperts, Tokens

_SCORED_AT_ONCE = 1024


@dataclass(eq=False)
class Row:
    request: Request
    random: np.random.Generator
    answer: asyncio.Future[Completion]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    routed_experts: list[RoutedExperts] = field(default_factory=list)

    @property
    def context(self) -> Tokens:
        prompt = self.request.prompt
        return np.concatenate([prompt, np.array(self.tokens, np.int32)]) if self.tokens else prompt

    def completion(self, reason: FinishReason, spec: EngineSpec) -> Completion:
        tokens, logprobs = np.array(self.tokens, np.int32), np.array(self.logprobs, np.float32)
        routed_experts = np.concatenate(self.routed_experts) if self.routed_experts else None
        return Completion(
            tokens, logprobs, reason, np.array(self.versions, np.int32), routed_experts, spec.text_of(tokens)
        )


class Decoder:
    def __init__(self, model: Any, spec: EngineSpec) -> None:
        self._model, self.spec = model, spec
        self.version, self.running = -1, asyncio.Event()
        self.running.set()
        self._choices: dict[Any, Tensor] = {}  # of the latest pass, layer by layer
        for name, module in model.named_modules() if spec.returns_routed_experts else ():
            if name.endswith(".mlp.experts"):
                module.register_forward_pre_hook(lambda experts, inputs: self._choices.update({experts: inputs[1]}))

    @torch.no_grad()
    def score(self, tokens: Tokens) -> Floats:
        ids = torch.tensor(tokens, dtype=torch.long, device=self._model.device)
        hidden = self._model.model(ids[None, :-1], use_cache=False).last_hidden_state[0]
        chunks = zip(hidden.split(_SCORED_AT_ONCE), ids[1:].split(_SCORED_AT_ONCE), strict=True)
        losses = [
            F.cross_entropy(self._model.lm_head(rows).float(), targets, reduction="none") for rows, targets in chunks
        ]
        return torch.cat(losses).neg().cpu().numpy()

    async def decode(self, rows: list[Row]) -> list[Row]:
        """Answers each row as it ends. The result is those that a refit cut short, whose cache has to be made anew."""
        await self._take_turn()
        version, sampling, cache = self.version, rows[0].request.sampling, DynamicCache(config=self._model.config)
        logits, mask = self._prefill(rows, cache)
        while True:
            tokens, logprobs = sample(logits, sampling, [row.random.random() for row in rows])
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                row.tokens.append(token)
                row.logprobs.append(logprob)
                row.versions.append(self.version)
                if reason := self._finish_reason(row):
                    row.answer.set_result(row.completion(reason, self.spec))
            live = [index for index, row in enumerate(rows) if not row.answer.done()]
            if not live:
                return []
            if len(live) < len(rows):
                kept = torch.tensor(live, device=tokens.device)
                cache.reorder_cache(kept)
                rows, tokens, mask = [rows[index] for index in live], tokens[kept], mask[kept]
            await self._take_turn()
            if self.version != version and self.spec.asynchrony.recomputes_cache:
                return rows
            mask = F.pad(mask, (0, 1), value=1)
            logits = self._forward(tokens[:, None], mask, cache)
            if (routed_experts := self._routes(len(rows))) is not None:
                for row, own in zip(rows, routed_experts, strict=True):
                    row.routed_experts.append(own)

    async def _take_turn(self) -> None:
        await asyncio.sleep(0)
        await self.running.wait()

    def _prefill(self, rows: list[Row], cache: Any) -> tuple[Tensor, Tensor]:
        """Each row's logits, and its mask."""
        device, contexts = self._model.device, [row.context for row in rows]
        distinct = {id(context): context for context in contexts}
        places, width = {key: index for index, key in enumerate(distinct)}, max(map(len, contexts))
        ids = torch.tensor(np.stack([np.pad(own, (width - len(own), 0)) for own in distinct.values()]), device=device)
        mask = torch.tensor([[0] * (width - len(own)) + [1] * len(own) for own in distinct.values()], device=device)
        logits = self._forward(ids.long(), mask, cache)

        owners = [places[id(context)] for context in contexts]
        if (routed_experts := self._routes(len(distinct))) is not None:
            for row, context, owner in zip(rows, contexts, owners, strict=True):
                row.routed_experts.append(
                    routed_experts[owner, width - len(context) + sum(map(len, row.routed_experts)) :]
                )
        copies = torch.tensor(owners, device=device)
        cache.reorder_cache(copies)
        return logits[copies], mask[copies]

    def _routes(self, sequences: int) -> RoutedExperts | None:
        """Of the latest pass, with a first axis for its sequences."""
        if not (self._choices and (experts := self.spec.model.architecture.experts)):
            return None
        choices = torch.stack(list(self._choices.values()), 1).unflatten(0, (sequences, -1))
        return choices.cpu().numpy().astype(np.min_scalar_type(experts.count - 1))

    @torch.no_grad()
    def _forward(self, ids: Tensor, mask: Tensor, cache: Any) -> Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        # The cache goes by position, as its keyword differs between versions of transformers.
        logits: Tensor = self._model(ids, mask, positions, cache, use_cache=True, logits_to_keep=1).logits
        return logits[:, -1].float()

    def _finish_reason(self, row: Row) -> FinishReason | None:
        strings, ends = self.spec.stop_strings(row.request), self.spec.end_tokens(row.request)
        # A character is at most four bytes, and so at most four tokens.
        tail = self.spec.tokenizer.decode(row.tokens[-4 * max(map(len, strings)) :]) if strings else ""
        if row.tokens[-1] in ends or any(string in tail for string in strings):
            return "stop"
        return "length" if len(row.tokens) >= row.request.max_new_tokens else None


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
