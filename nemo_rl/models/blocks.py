"""The tensors of each kind of block, under Hugging Face's names."""

from collections.abc import Iterator
from dataclasses import replace

from nemo_rl.models.architecture import Architecture, DeltaNet, Experts, GroupedAttention, Indexer, LatentAttention
from nemo_rl.models.table import COLUMNS, CONVOLUTION, EMBEDDING, HEAD, ROWS, SCORE_HEAD, Role, Weight


def weight_table(model: Architecture, every_expert: bool = True) -> list[Weight]:
    """Without `every_expert`, the first expert stands for all. A layer's weights are in the order of its parameters."""
    matrix = (model.vocab_size, model.hidden_size)
    table = [Weight(EMBEDDING, matrix, "embedding.word_embeddings.weight", ROWS)]
    for layer in range(model.num_layers):
        table += _in_layer(layer, _decoder_layer(model, layer, every_expert))
    for layer in range(model.num_layers, model.num_layers + model.mtp_layers):
        table += _in_layer(layer, _mtp_layer(model, layer, every_expert))
    table.append(_norm("model.norm", model.hidden_size, "decoder.final_layernorm", model.centred_norms))
    if model.score_head:
        return [*table, Weight(SCORE_HEAD, (1, model.hidden_size), "score_head.weight")]
    return [
        *table,
        Weight(HEAD, matrix, "output_layer.weight", ROWS, Role.CARRIED if model.tied_head else Role.TRAINED),
    ]


def _in_layer(layer: int, weights: Iterator[Weight]) -> Iterator[Weight]:
    return (replace(weight, name=f"model.layers.{layer}.{weight.name}", layer=layer) for weight in weights)


def _norm(module: str, size: int, parameter: str | None = None, centred: bool = False) -> Weight:
    return Weight(f"{module}.weight", (size,), f"{parameter or module}.weight", init="zeros" if centred else "ones")


def _vector(name: str, size: int, split: int | None = None, parameter: str | None = None) -> Weight:
    return Weight(name, (size,), parameter or name, split, init="zeros")


def _linear(module: str, rows: int, columns: int, split: int | None = None, fused: str | None = None) -> Weight:
    return Weight(f"{module}.weight", (rows, columns), f"{fused or module}.weight", split)


def _decoder_layer(model: Architecture, layer: int, every_expert: bool) -> Iterator[Weight]:
    hidden = model.hidden_size
    norms = ["input_layernorm", "post_attention_layernorm", "post_feedforward_layernorm"]
    yield _norm(norms[model.post_norm], hidden, "attention_norm", model.centred_norms)
    if delta_net := model.delta_net_in(layer):
        yield from _delta_net(delta_net, hidden)
    elif isinstance(model.attention, GroupedAttention):
        yield from _grouped_attention(model.attention, hidden, model.centred_norms)
    else:
        yield from _latent_attention(model.attention, hidden)
        if model.indexer and layer in model.indexer.layers:
            yield from (replace(w, role=Role.FROZEN) for w in _indexer(model.indexer, hidden, model.attention.q_rank))
    yield _norm(norms[model.post_norm + 1], hidden, "mlp_norm", model.centred_norms)
    experts = model.experts_in(layer)
    yield from _moe(experts, hidden, every_expert) if experts else _mlp("mlp", hidden, model.mlp_size)


def _mtp_layer(model: Architecture, layer: int, every_expert: bool) -> Iterator[Weight]:
    hidden = model.hidden_size
    yield from _decoder_layer(model, layer, every_expert)
    yield from (_norm("enorm", hidden), _norm("hnorm", hidden), _norm("shared_head.norm", hidden, "final_layernorm"))
    yield _linear("eh_proj", hidden, 2 * hidden)
    for copy in ("embed_tokens", "shared_head.head"):  # some checkpoints repeat the embedding and the head here
        yield replace(_linear(copy, model.vocab_size, hidden), role=Role.CARRIED)


def _grouped_attention(attention: GroupedAttention, hidden: int, centred: bool) -> Iterator[Weight]:
    width, kv_width = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    if attention.sinks:
        yield _vector("self_attn.sinks", attention.heads, ROWS)
    for name, rows in (("q", width * (1 + attention.gated)), ("k", kv_width), ("v", kv_width)):
        yield _linear(f"self_attn.{name}_proj", rows, hidden, ROWS, fused="self_attn.qkv_proj")
        if attention.qkv_bias:
            yield _vector(f"self_attn.{name}_proj.bias", rows, ROWS, "self_attn.qkv_proj.bias")
    for name, whole in (("q", width), ("k", kv_width)) if attention.qk_norm else ():
        norm = _norm(f"self_attn.{name}_norm", attention.head_dim, centred=centred)
        yield replace(norm, shape=(whole,), split=ROWS) if attention.norms_span_heads else norm
    yield _linear("self_attn.o_proj", hidden, width, COLUMNS)
    if attention.output_bias:
        yield _vector("self_attn.o_proj.bias", hidden, parameter="self_attn.o_proj.bias_of_sum")


def _delta_net(shape: DeltaNet, hidden: int) -> Iterator[Weight]:
    channels, values, heads = sum(shape.widths), shape.widths[2], shape.value_heads
    yield from (_vector(f"linear_attn.{name}", heads, ROWS, f"self_attn.{name}") for name in ("dt_bias", "A_log"))
    yield Weight(CONVOLUTION, (channels, shape.kernel), "self_attn.conv1d", ROWS)
    for name, rows in (("qkv", channels), ("z", values), ("b", heads), ("a", heads)):
        yield _linear(f"linear_attn.in_proj_{name}", rows, hidden, ROWS, fused="self_attn.in_proj")
    yield _norm("linear_attn.norm", shape.value_dim, "self_attn.norm")
    yield _linear("linear_attn.out_proj", hidden, values, COLUMNS, fused="self_attn.out_proj")


def _latent_attention(attention: LatentAttention, hidden: int) -> Iterator[Weight]:
    heads, q_rank, kv_rank = attention.heads, attention.q_rank, attention.kv_rank
    if q_rank:
        yield _linear("self_attn.q_a_proj", q_rank, hidden, fused="self_attn.down_proj")
    yield _linear("self_attn.kv_a_proj_with_mqa", kv_rank + attention.rope_dim, hidden, fused="self_attn.down_proj")
    if q_rank:
        yield _norm("self_attn.q_a_layernorm", q_rank)
    yield _norm("self_attn.kv_a_layernorm", kv_rank)
    name, rows = "q_b_proj" if q_rank else "q_proj", heads * (attention.nope_dim + attention.rope_dim)
    yield _linear(f"self_attn.{name}", rows, q_rank or hidden, ROWS, fused="self_attn.q_b_proj")
    yield _linear("self_attn.kv_b_proj", heads * (attention.nope_dim + attention.value_dim), kv_rank, ROWS)
    yield _linear("self_attn.o_proj", hidden, heads * attention.value_dim, COLUMNS)


def _indexer(indexer: Indexer, hidden: int, q_rank: int) -> Iterator[Weight]:
    module = "self_attn.indexer"
    yield _linear(f"{module}.wq_b", indexer.heads * indexer.head_dim, q_rank)
    yield _linear(f"{module}.wk", indexer.head_dim, hidden)
    yield _linear(f"{module}.weights_proj", indexer.heads, hidden)
    yield _norm(f"{module}.k_norm", indexer.head_dim)
    yield _vector(f"{module}.k_norm.bias", indexer.head_dim)


def _mlp(module: str, hidden: int, size: int, trainer_module: str | None = None) -> Iterator[Weight]:
    trainer_module = trainer_module or module
    for name in ("gate", "up"):
        yield _linear(f"{module}.{name}_proj", size, hidden, ROWS, fused=f"{trainer_module}.gate_up_proj")
    yield _linear(f"{module}.down_proj", hidden, size, COLUMNS, fused=f"{trainer_module}.down_proj")


def _moe(experts: Experts, hidden: int, every_expert: bool) -> Iterator[Weight]:
    yield _linear("mlp.router" if experts.clamped else "mlp.gate", experts.count, hidden, fused="mlp.gate")
    if experts.clamped:
        yield _vector("mlp.router.bias", experts.count, parameter="mlp.gate.bias")
    if not experts.softmax:
        yield replace(_vector("mlp.gate.e_score_correction_bias", experts.count), role=Role.FROZEN, float32=True)
    if experts.shared_size:
        name = "mlp.shared_expert" if experts.gated_shared else "mlp.shared_experts"
        yield from _mlp(name, hidden, experts.shared_size, "mlp.shared_experts")
    if experts.gated_shared:
        yield _linear("mlp.shared_expert_gate", 1, hidden)
    kind = _clamped_mlp if experts.clamped else _mlp
    for expert in range(experts.count if every_expert else 1):
        for weight in kind(f"mlp.experts.{expert}", hidden, experts.size, "mlp.experts"):
            yield replace(weight, expert=expert)


def _clamped_mlp(module: str, hidden: int, size: int, trainer_module: str) -> Iterator[Weight]:
    """Each shard of an expert adds a slice of the output's bias."""
    yield _linear(f"{module}.gate_up_proj", 2 * size, hidden, ROWS, fused=f"{trainer_module}.gate_up_proj")
    yield _linear(f"{module}.down_proj", hidden, size, COLUMNS, fused=f"{trainer_module}.down_proj")
    yield _vector(f"{module}.gate_up_proj.bias", 2 * size, ROWS, f"{trainer_module}.inner.bias")
    yield _vector(f"{module}.down_proj.bias", hidden, ROWS, f"{trainer_module}.outer.bias")
