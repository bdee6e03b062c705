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
        self.builder, self._logprob_chunk = builder, logprob_chunk
        submodules = TransformerBlockSubmodules(
            layer_specs=[_spec(builder, DecoderLayer, builder, layer) for layer in layers],
            layer_norm=_spec(builder, builder.norm),
        )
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
        self.mtp_process = bool(self.post_process and self.config.mtp_num_layers)
        if self.mtp_process:
            self.mtp_layer = self.builder.build(MtpLayer, self.builder, model.num_layers)
            if not self.pre_process:
                self.embedding = LanguageModelEmbedding(self.config, model.vocab_size, model.context, "none")
        super().setup_embeddings_and_output_layer()

    def forward(self, batch: TokenBatch) -> Tensor:
        """Returns [shard, 1, hidden]. The pipeline schedule has set the input of any stage but the first."""
        embedded = self._embed(batch, batch.micro_batch.tokens) if self.pre_process else None
        return self.decoder(embedded, attention_mask=None, packed_seq_params=batch)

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


def _spec(builder: LayerBuilder, make: Callable[..., nn.Module], *args: Any) -> ModuleSpec:
    return ModuleSpec(_Factory, params={"build": lambda: builder.build(make, *args)})


def _megatron_config(builder: LayerBuilder, layout: PolicyLayout) -> TransformerConfig:
    """Sets only what the embedding, the pipeline schedules and DDP read, since attention and MoE are ours."""
    is_pipelined = len(layout.stages) > 1
    return TransformerConfig(
        num_layers=builder.model.num_layers,
        hidden_size=builder.model.hidden_size,
        num_attention_heads=builder.model.attention.heads,
        mtp_num_layers=builder.config.mtp_num_layers or None,
        tensor_model_parallel_size=layout.tensor,
        sequence_parallel=layout.tensor > 1,
        context_parallel_size=layout.context,
        pipeline_model_parallel_size=len(layout.stages),
        num_layers_in_first_pipeline_stage=len(layout.stages[0]) if is_pipelined else None,
        num_layers_in_last_pipeline_stage=len(layout.stages[-1]) if is_pipelined else None,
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
