"""Megatron's GPTModel for one pipeline stage, with our layers in its slots."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from nemo_rl.losses.interface import ScoredTokens
from nemo_rl.planning.policy import PolicyLayout
from nemo_rl.policy.layers.decoder import Blueprint, DecoderLayer, MtpLayer
from nemo_rl.policy.layers.head import Readout
from nemo_rl.policy.layers.router import Router
from nemo_rl.policy.layers.tokens import TokenBatch
from nemo_rl.records.sampling import Sampling


class Transformer(GPTModel):
    compare: Callable[[Readout, float, Tensor], Tensor]  # with a micro-batch's lessons; the teachers set it

    def __init__(self, blueprint: Blueprint, layout: PolicyLayout, stage: int, logprob_chunk: int | None) -> None:
        model, layers = blueprint.model, layout.stages[stage]
        self.blueprint, self._logprob_chunk = blueprint, logprob_chunk
        slots = TransformerBlockSubmodules(
            layer_specs=[_slot(blueprint, DecoderLayer, blueprint, layer) for layer in layers],
            layer_norm=_slot(blueprint, blueprint.norm),
        )
        super().__init__(
            _megatron_config(blueprint, layout),
            slots,
            model.vocab_size,
            model.context,
            pre_process=stage == 0,
            post_process=stage == len(layout.stages) - 1,
            share_embeddings_and_output_weights=model.tied_head,
            position_embedding_type="none",
        )
        self.layers: dict[int, nn.Module] = dict(zip(layers, self.decoder.layers, strict=True))
        if self.post_process:
            self.output_layer.adapter = None
        self._routers = [module for module in self.modules() if isinstance(module, Router)]
        if self.mtp_process:
            self.layers[model.num_layers] = self.next_but_one

    def setup_embeddings_and_output_layer(self) -> None:
        """Megatron calls this last in its constructor, and ties every stage's copy of the embedding here."""
        model = self.blueprint.model
        self.mtp_process = bool(self.post_process and self.config.mtp_num_layers)
        if self.mtp_process:
            self.next_but_one = self.blueprint.build(MtpLayer, self.blueprint, model.num_layers)
            if not self.pre_process:
                self.embedding = LanguageModelEmbedding(self.config, model.vocab_size, model.context, "none")
        super().setup_embeddings_and_output_layer()

    def forward(self, rows: TokenBatch) -> Tensor:
        """[shard, 1, hidden]. A later stage's input was set by the pipeline schedule."""
        embedded = self._embed(rows, rows.batch.tokens) if self.pre_process else None
        hidden: Tensor = self.decoder(embedded, attention_mask=None, packed_seq_params=rows)
        return hidden

    def replay_counts(self) -> list[Tensor]:
        """Of the forward pass that has just run, which replayed routes."""
        return [router.replay_counts for router in self._routers if router.replay_counts is not None]

    def score(self, hidden: Tensor, rows: TokenBatch, sampling: Sampling) -> ScoredTokens:
        """On the last stage. Every tensor and context rank gets the scores of all targets."""
        batch, readout, trains = rows.batch, self.readout(hidden, rows), torch.is_grad_enabled()
        logprobs = readout.whole(readout.logprobs(batch.labels, sampling))
        return ScoredTokens(
            logprobs[:, 0],
            logprobs[:, 1],
            {name: rows.tensor(values) for name, values in batch.columns.items()},
            rows.tensor(batch.sample_index),
            len(batch.samples),
            self._mtp_logprobs(hidden[:, 0], readout.head, rows) if self.mtp_process and trains else None,
            self.compare(readout, sampling.temperature, logprobs[:, 1]) if batch.teacher_logprobs and trains else None,
        )

    def readout(self, hidden: Tensor, rows: TokenBatch) -> Readout:
        """On the last stage."""
        head = self.shared_embedding_or_output_weight() if self.blueprint.model.tied_head else self.output_layer.weight
        head = self.output_layer.adapter.added_to(head) if self.output_layer.adapter else head
        return self._readout(hidden[:, 0], head, rows, rows.batch.scored)

    def _embed(self, rows: TokenBatch, tokens: np.ndarray) -> Tensor:
        embedded: Tensor = self.embedding(rows.own(tokens).long()[None], None)
        return embedded

    def _readout(self, hidden: Tensor, head: Tensor, rows: TokenBatch, at: np.ndarray) -> Readout:
        mesh = self.blueprint.mesh
        ours, places = rows.locate(at)
        states = mesh.tensor.gather(hidden)[rows.tensor(places)]
        return Readout(states, head, ours, len(at), rows, mesh, self._logprob_chunk)

    def _mtp_logprobs(self, hidden: Tensor, head: Tensor, rows: TokenBatch) -> Tensor:
        # A prefix is followed by its first child, and all of its children start with the same token.
        following = self._embed(rows, np.roll(rows.batch.tokens, -1))[:, 0]
        if self.blueprint.config.mtp_detach_heads:
            hidden, following, head = hidden.detach(), following.detach(), head.detach()
        earlier = rows.batch.previous_tokens()[rows.batch.scored]
        states, valid = self.next_but_one.predict(hidden, following, rows), earlier >= 0
        readout = self._readout(states, head, rows, earlier[valid])
        return readout.whole(readout.logprobs(rows.batch.labels[valid], Sampling()))[:, 0]


class _Slot(nn.Module):
    """Megatron wants a class in each slot, and calls it with arguments that are meant for its own layers."""

    def __new__(cls, build: Callable[[], nn.Module], **unused: Any) -> Any:
        return build()


def _slot(blueprint: Blueprint, make: Callable[..., nn.Module], *args: Any) -> ModuleSpec:
    return ModuleSpec(_Slot, params={"build": lambda: blueprint.build(make, *args)})


def _megatron_config(blueprint: Blueprint, layout: PolicyLayout) -> TransformerConfig:
    """Only what the embedding, the schedules and DDP read: attention and experts are ours."""
    is_pipelined = len(layout.stages) > 1
    return TransformerConfig(
        num_layers=blueprint.model.num_layers,
        hidden_size=blueprint.model.hidden_size,
        num_attention_heads=blueprint.model.attention.heads,
        mtp_num_layers=blueprint.config.mtp_num_layers or None,
        tensor_model_parallel_size=layout.tensor,
        sequence_parallel=layout.tensor > 1,
        context_parallel_size=layout.context,
        pipeline_model_parallel_size=len(layout.stages),
        num_layers_in_first_pipeline_stage=len(layout.stages[0]) if is_pipelined else None,
        num_layers_in_last_pipeline_stage=len(layout.stages[-1]) if is_pipelined else None,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        params_dtype=blueprint.dtype,
        pipeline_dtype=blueprint.dtype,
        bf16=blueprint.dtype == torch.bfloat16,
        transformer_impl="local",
        perform_initialization=False,
        hidden_dropout=0.0,
        calculate_per_token_loss=True,  # gradients are summed, since a loss brings its own denominator
    )
