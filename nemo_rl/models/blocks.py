"""The tensors of each kind of block, under Hugging Face's names."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from nemo_rl.models.architecture import Activation, Architecture, Experts, GroupedAttention, Indexer, LatentAttention
from nemo_rl.models.linear_blocks import linear_attention
from nemo_rl.models.table import (
    COLUMNS,
    EMBEDDING,
    HEAD,
    ROWS,
    SCORE_HEAD,
    Role,
    Weight,
    linear,
    norm,
    unquantised,
    vector,
)

# The norms of the attention's input and output, and of the MLP's.
_NORMS = {
    "input": ("input_layernorm", None, "post_attention_layernorm", None),
    "output": (None, "post_attention_layernorm", None, "post_feedforward_layernorm"),
    "both": ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
}


def weight_table(model: Architecture, every_expert: bool = True) -> list[Weight]:
    """Without `every_expert`, the first expert stands for all. A layer's weights are in the order of its parameters."""
    matrix = (model.vocab_size, model.hidden_size)
    table = [Weight(EMBEDDING, matrix, "embedding.word_embeddings.weight", ROWS)]
    for layer in range(model.num_layers):
        table += _in_layer(layer, _decoder_layer(model, layer, every_expert))
    for layer in range(model.num_layers, model.num_layers + model.mtp_layers):
        table += _in_layer(layer, _mtp_layer(model, layer, every_expert))
    table.append(norm("model.norm", model.hidden_size, "decoder.final_layernorm", model.centred_norms))
    if model.score_head:
        return [*table, Weight(SCORE_HEAD, (1, model.hidden_size), "score_head.weight")]
    return [
        *table,
        Weight(HEAD, matrix, "output_layer.weight", ROWS, Role.CARRIED if model.tied_head else Role.TRAINED),
    ]


def _in_layer(layer: int, weights: Iterator[Weight]) -> Iterator[Weight]:
    return (replace(weight, name=f"model.layers.{layer}.{weight.name}", layer=layer) for weight in weights)


def _decoder_layer(model: Architecture, layer: int, every_expert: bool) -> Iterator[Weight]:
    """A layer with one block calls it its mixer."""
    is_single = model.mlp_layers is not None
    norms = ("norm", None) * 2 if is_single else _NORMS[model.norms]
    blocks = [_block(model, "attention", *norms[:2], _attention(model, layer))] * model.has_attention(layer)
    blocks += [_block(model, "mlp", *norms[2:], _feed_forward(model, layer, every_expert))] * model.has_mlp(layer)
    for weight in chain(*blocks):
        yield replace(weight, name=re.sub(r"^(self_attn|mlp)\.", "mixer.", weight.name)) if is_single else weight


def _block(
    model: Architecture, kind: str, before: str | None, after: str | None, weights: Iterator[Weight]
) -> Iterator[Weight]:
    hidden, streams = model.hidden_size, model.streams
    if model.hyper_connections:
        name, mixes = f"hc_{'ffn' if kind == 'mlp' else 'attn'}", streams * (streams + 2)
        yield Weight(f"{name}_fn", (mixes, streams * hidden), f"{kind}_streams.fn")
        yield vector(f"{name}_base", mixes, parameter=f"{kind}_streams.base")
        yield Weight(f"{name}_scale", (3,), f"{kind}_streams.scale", init="ones")
    if before:
        yield norm(before, hidden, f"{kind}_norm", model.centred_norms)
    yield from weights
    if after:
        yield norm(after, hidden, f"{kind}_output_norm", model.centred_norms)


def _attention(model: Architecture, layer: int) -> Iterator[Weight]:
    hidden, shape = model.hidden_size, model.attention
    if recurrent := model.linear_attention_in(layer):
        yield from linear_attention(recurrent, hidden)
    elif isinstance(shape, GroupedAttention):
        yield from _grouped_attention(shape, hidden, model.centred_norms)
    else:
        weights = list(_latent_attention(shape, hidden))
        if shape.indexer and layer in shape.indexer.layers:
            weights += (replace(w, role=Role.FROZEN) for w in _indexer(shape.indexer, hidden, shape.q_rank))
        yield from weights if shape.rope_dim else map(unquantised, weights)  # as vLLM holds GLM-5.3-Flash's


def _feed_forward(model: Architecture, layer: int, every_expert: bool) -> Iterator[Weight]:
    hidden, experts = model.hidden_size, model.experts_in(layer)
    yield from _moe(experts, hidden, every_expert) if experts else _mlp("mlp", hidden, model.mlp_size, model.activation)


def _mtp_layer(model: Architecture, layer: int, every_expert: bool) -> Iterator[Weight]:
    hidden = model.hidden_size
    yield from _decoder_layer(model, layer, every_expert)
    yield from (norm("enorm", hidden), norm("hnorm", hidden), norm("shared_head.norm", hidden, "final_layernorm"))
    yield unquantised(linear("eh_proj", hidden, 2 * hidden))
    for copy in ("embed_tokens", "shared_head.head"):  # some checkpoints repeat the embedding and the head here
        yield replace(linear(copy, model.vocab_size, hidden), role=Role.CARRIED)


def _grouped_attention(attention: GroupedAttention, hidden: int, centred: bool) -> Iterator[Weight]:
    width, kv_width = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    if attention.sinks:
        yield vector("self_attn.sinks", attention.heads, ROWS)
    for name, rows in (("q", width * (1 + attention.gated)), ("k", kv_width), ("v", kv_width)):
        yield linear(f"self_attn.{name}_proj", rows, hidden, ROWS, fused="self_attn.qkv_proj")
        if attention.qkv_bias:
            yield vector(f"self_attn.{name}_proj.bias", rows, ROWS, "self_attn.qkv_proj.bias")
    for name, whole in (("q", width), ("k", kv_width)) if attention.qk_norm else ():
        of_head = norm(f"self_attn.{name}_norm", attention.head_dim, centred=centred)
        yield replace(of_head, shape=(whole,), split=ROWS) if attention.norms_span_heads else of_head
    yield linear("self_attn.o_proj", hidden, width, COLUMNS)
    if attention.output_bias:
        yield vector("self_attn.o_proj.bias", hidden, parameter="self_attn.o_proj.bias_of_sum")


def _latent_attention(attention: LatentAttention, hidden: int) -> Iterator[Weight]:
    heads, q_rank, kv_rank = attention.heads, attention.q_rank, attention.kv_rank
    if q_rank:
        yield linear("self_attn.q_a_proj", q_rank, hidden, fused="self_attn.down_proj")
    yield linear("self_attn.kv_a_proj_with_mqa", kv_rank + attention.rope_dim, hidden, fused="self_attn.down_proj")
    if q_rank:
        yield norm("self_attn.q_a_layernorm", q_rank)
    yield norm("self_attn.kv_a_layernorm", kv_rank)
    name, rows = "q_b_proj" if q_rank else "q_proj", heads * (attention.nope_dim + attention.rope_dim)
    yield linear(f"self_attn.{name}", rows, q_rank or hidden, ROWS, fused="self_attn.q_b_proj")
    yield linear("self_attn.kv_b_proj", heads * (attention.nope_dim + attention.value_dim), kv_rank, ROWS)
    yield linear("self_attn.o_proj", hidden, heads * attention.value_dim, COLUMNS)


def _indexer(indexer: Indexer, hidden: int, q_rank: int) -> Iterator[Weight]:
    module = "self_attn.indexer"
    if indexer.pool > 1:
        for name, shape in (("ape", (indexer.pool, indexer.head_dim)), ("gate", (indexer.head_dim, hidden))):
            yield Weight(f"{module}.index_kpool_compress_{name}", shape, f"{module}.pool_{name}")
    yield linear(f"{module}.wq_b", indexer.heads * indexer.head_dim, q_rank)
    yield linear(f"{module}.wk", indexer.head_dim, hidden)
    yield unquantised(linear(f"{module}.weights_proj", indexer.heads, hidden))
    yield norm(f"{module}.k_norm", indexer.head_dim)
    yield vector(f"{module}.k_norm.bias", indexer.head_dim)


def _mlp(
    module: str, hidden: int, size: int, activation: Activation, trainer_module: str | None = None
) -> Iterator[Weight]:
    trainer_module = trainer_module or module
    for name in ("gate", "up")[-activation.inputs :]:
        yield linear(f"{module}.{name}_proj", size, hidden, ROWS, fused=f"{trainer_module}.gate_up_proj")
    yield linear(f"{module}.down_proj", hidden, size, COLUMNS, fused=f"{trainer_module}.down_proj")


def _moe(experts: Experts, hidden: int, every_expert: bool) -> Iterator[Weight]:
    yield linear("mlp.router" if experts.clamped else "mlp.gate", experts.count, hidden, fused="mlp.gate")
    if experts.clamped:
        yield vector("mlp.router.bias", experts.count, parameter="mlp.gate.bias")
    if not experts.softmax:
        yield replace(vector("mlp.gate.e_score_correction_bias", experts.count), role=Role.FROZEN, float32=True)
    if experts.shared_size:
        name = "mlp.shared_expert" if experts.gated_shared else "mlp.shared_experts"
        yield from _mlp(name, hidden, experts.shared_size, experts.activation, "mlp.shared_experts")
    if experts.gated_shared:
        yield linear("mlp.shared_expert_gate", 1, hidden)
    if latent := experts.latent_size:
        yield from (linear("mlp.fc1_latent_proj", latent, hidden), linear("mlp.fc2_latent_proj", hidden, latent))
    for expert in range(experts.count if every_expert else 1):
        sizes = f"mlp.experts.{expert}", latent or hidden, experts.size
        for weight in _clamped_mlp(*sizes) if experts.clamped else _mlp(*sizes, experts.activation, "mlp.experts"):
            yield replace(weight, expert=expert)


def _clamped_mlp(module: str, hidden: int, size: int) -> Iterator[Weight]:
    """Each shard of an expert adds a slice of the output's bias."""
    trainer_module = "mlp.experts"
    yield linear(f"{module}.gate_up_proj", 2 * size, hidden, ROWS, fused=f"{trainer_module}.gate_up_proj")
    yield linear(f"{module}.down_proj", hidden, size, COLUMNS, fused=f"{trainer_module}.down_proj")
    yield vector(f"{module}.gate_up_proj.bias", 2 * size, ROWS, f"{trainer_module}.inner.bias")
    yield vector(f"{module}.down_proj.bias", hidden, ROWS, f"{trainer_module}.outer.bias")
