"""Megatron's GPTModel for one pipeline stage, built from our layers."""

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

from nemo_rl.losses.interface import ScoredTokens, SplitSamples, TokenValues
from nemo_rl.models.table import EMBEDDING, Weight
from nemo_rl.planning.policy import PolicyLayout
from nemo_rl.policy.layers.decoder import DecoderLayer, LayerBuilder, MtpLayer
from nemo_rl.policy.layers.head import HeadInputs
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.tokens import TokenBatch
from nemo_rl.records.sampling import Sampling


class Transformer(GPTModel):
    teacher_kl: Callable[[HeadInputs, float, Tensor], Tensor]  # `Teachers` sets it, for distillation

    def __init__(self, builder: LayerBuilder, layout: PolicyLayout, stage: int, logprob_chunk: int | None) -> None:
        model, layers = builder.model, layout.stages[stage]
        self.builder, self.layout, self._logprob_chunk = builder, layout, logprob_chunk
        self._chunks = layout.chunks[stage :: len(layout.stages)]
        # Called with each layer's number and input, and with the head's, which counts as one more layer.
        self.before_layer: Callable[[int, Tensor, bool], Tensor] = lambda layer, hidden, is_last_micro_batch: hidden
        submodules = TransformerBlockSubmodules([_layer_spec(builder, layer, layout.fsdp) for layer in layers])
        super().__init__(
            _megatron_config(builder, layout),
            submodules,
            model.vocab_size,
            model.context,
            pre_process=stage == 0,
            post_process=stage == len(layout.stages) - 1,
            share_embeddings_and_output_weights=model.tied_head,
            position_embedding_type="none",
        )
        self.layers: dict[int, nn.Module] = dict(zip(layers, self.decoder.layers, strict=True))
        if self.post_process and model.score_head:
            del self.output_layer
            self.score_head = builder.build(Linear, model.hidden_size, 1)
        elif self.post_process:
            self.output_layer.adapter = None
        if self.mtp_process:
            self.layers[model.num_layers] = self.mtp_layer

    def setup_embeddings_and_output_layer(self) -> None:
        """Megatron calls this last in its constructor, and ties every stage's copy of the embedding here."""
        model = self.builder.model
        if self.post_process:
            self.decoder.final_layernorm = self.builder.build(self.builder.norm)
        self.mtp_process = bool(self.post_process and self.config.mtp_num_layers)
        if self.mtp_process:
            self.mtp_layer = self.builder.build(MtpLayer, self.builder, model.num_layers)
            if not self.pre_process:
                self.embedding = LanguageModelEmbedding(self.config, model.vocab_size, model.context, "none")
        super().setup_embeddings_and_output_layer()

    def forward(
        self, batch: TokenBatch, hidden: Tensor | None = None, chunk: int = 0, is_last_micro_batch: bool = False
    ) -> Tensor:
        """One of this stage's chunks. `hidden` is the previous chunk's result, if there is one: [shard, 1, hidden]."""
        if hidden is None:
            self.before_layer(-1, torch.empty(0), is_last_micro_batch)
            hidden = self._embed(batch, batch.micro_batch.tokens)
        for layer in self._chunks[chunk]:
            hidden = self.before_layer(layer, hidden, is_last_micro_batch)
            hidden, _ = self.layers[layer](hidden_states=hidden, packed_seq_params=batch)
        if self.post_process and chunk == len(self._chunks) - 1:
            hidden = self.before_layer(self.builder.model.num_layers, hidden, is_last_micro_batch)
            return self.decoder.final_layernorm(hidden)
        return hidden

    def first_use(self, weight: Weight) -> int:
        """The first layer of this stage that reads the weight, as `before_layer` counts. The embedding is -1."""
        if weight.layer is not None:
            return weight.layer
        return -1 if weight.name == EMBEDDING and self.pre_process else self.builder.model.num_layers

    def score(self, hidden: Tensor, batch: TokenBatch, sampling: Sampling) -> ScoredTokens:
        """Scores the labels on the last stage. Every tensor and context rank gets the scores of all of them."""
        micro_batch, inputs = batch.micro_batch, self.head_inputs(hidden, batch)
        logprobs = inputs.all_gather(inputs.logprobs(micro_batch.labels, sampling))
        trains_mtp = self.mtp_process and torch.is_grad_enabled()
        distils = micro_batch.teacher_logprobs and torch.is_grad_enabled()
        return ScoredTokens(
            logprobs=logprobs[:, 0],
            unfiltered_logprobs=logprobs[:, 1],
            columns=batch.columns(),
            sample_index=batch.tensor(micro_batch.sample_index),
            samples=len(micro_batch.samples),
            mtp_logprobs=self._mtp_logprobs(hidden[:, 0], inputs.head, batch) if trains_mtp else None,
            teacher_kl=self.teacher_kl(inputs, sampling.temperature, logprobs[:, 1]) if distils else None,
            split=_split_samples(batch),
        )

    def values(self, hidden: Tensor, batch: TokenBatch) -> TokenValues:
        """The score head's values on the last stage. Each rank computes those of its shard, and gets all of them."""
        micro_batch, mesh = batch.micro_batch, batch.mesh
        local, positions = batch.locate(micro_batch.scored)
        rank, positions = np.divmod(positions, len(hidden))
        is_here = rank == mesh.tensor.rank
        values = hidden[batch.tensor(positions[is_here]), 0].float() @ self.score_head.weight[0].float()
        padded = values.new_zeros(len(micro_batch.scored)).index_copy(0, batch.tensor(local[is_here]), values)
        return TokenValues(mesh.context.sum(mesh.tensor.sum(padded)), batch.columns())

    def head_inputs(self, hidden: Tensor, batch: TokenBatch) -> HeadInputs:
        """What the head needs to score the labels. Only the last stage has it."""
        head = self.shared_embedding_or_output_weight() if self.builder.model.tied_head else self.output_layer.weight
        head = self.output_layer.adapter.added_to(head) if self.output_layer.adapter else head
        return self._head_inputs(hidden[:, 0], head, batch, batch.micro_batch.scored)

    def _embed(self, batch: TokenBatch, tokens: np.ndarray) -> Tensor:
        return self.embedding(batch.local(tokens).long()[None], None)

    def _head_inputs(self, hidden: Tensor, head: Tensor, batch: TokenBatch, tokens: np.ndarray) -> HeadInputs:
        local, positions = batch.locate(tokens)
        states = batch.mesh.tensor.all_gather(hidden)[batch.tensor(positions)]
        return HeadInputs(states, head, local, len(tokens), batch, self._logprob_chunk)

    def _mtp_logprobs(self, hidden: Tensor, head: Tensor, batch: TokenBatch) -> Tensor:
        # A segment is followed by its first child, and all of its children start with the same token.
        following = self._embed(batch, np.roll(batch.micro_batch.tokens, -1))[:, 0]
        if self.builder.config.mtp_detach_heads:
            hidden, following, head = hidden.detach(), following.detach(), head.detach()
        earlier = batch.micro_batch.previous_tokens()[batch.micro_batch.scored]
        states, valid = self.mtp_layer.predict(hidden, following, batch), earlier >= 0
        inputs = self._head_inputs(states, head, batch, earlier[valid])
        return inputs.all_gather(inputs.logprobs(batch.micro_batch.labels[valid], Sampling()))[:, 0]


def _split_samples(batch: TokenBatch) -> SplitSamples | None:
    if not (whole := batch.micro_batch.whole):
        return None
    columns = {name: batch.tensor(values) for name, values in whole.columns.items()}
    return SplitSamples(batch.tensor(whole.own), batch.tensor(whole.sample_index), columns)


class _Factory(nn.Module):
    """A ModuleSpec needs a class, and Megatron calls it with arguments that only its own layers take."""

    def __new__(cls, build: Callable[[], nn.Module], **unused: Any) -> Any:
        return build()


def _layer_spec(builder: LayerBuilder, layer: int, is_sharded: bool) -> ModuleSpec:
    def build() -> nn.Module:
        module = builder.build(DecoderLayer, builder, layer)
        for parameter in module.parameters() if is_sharded else ():  # under FSDP, no rank has room for all layers
            parameter.untyped_storage().resize_(0)
        return module

    return ModuleSpec(_Factory, params={"build": build})


def _megatron_config(builder: LayerBuilder, layout: PolicyLayout) -> TransformerConfig:
    """Sets only what the embedding, the pipeline schedules and DDP read, since attention and MoE are ours."""
    return TransformerConfig(
        num_layers=len(layout.stages),  # Megatron would only divide them, and the layout has done that
        hidden_size=builder.model.hidden_size,
        num_attention_heads=builder.model.attention.heads,
        mtp_num_layers=builder.config.mtp_num_layers or None,
        tensor_model_parallel_size=layout.tensor,
        sequence_parallel=layout.tensor > 1,
        context_parallel_size=layout.context,
        pipeline_model_parallel_size=len(layout.stages),
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        params_dtype=builder.dtype,
        pipeline_dtype=builder.dtype,
        bf16=builder.dtype == torch.bfloat16,
        transformer_impl="local",
        perform_initialization=False,
        hidden_dropout=0.0,
        calculate_per_token_loss=True,  # gradients are summed, since a loss brings its own denominator
    )
