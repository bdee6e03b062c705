"""The table of a model's tensors, under their on-disk names. Loading, refit and export all read it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal

from nemo_rl.models.architecture import Architecture, Experts, GroupedAttention, Indexer, LatentAttention

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
ROWS, COLUMNS = 0, 1
_EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.\d+")


class Role(Enum):
    TRAINED = auto()
    FROZEN = auto()
    CARRIED = auto()  # a checkpoint may hold it, and nothing computes with it


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    parameter: str  # in the trainer, below the layer if it has one; weights that share one are stacked by rows
    split: int | None = None  # the axis that tensor parallelism divides
    role: Role = Role.TRAINED
    init: Literal["normal", "ones", "zeros"] = "normal"
    float32: bool = False  # whatever the model's precision
    layer: int | None = None
    expert: int | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def module(self) -> str:
        """One name for a projection of all of a layer's experts."""
        return module_of(self.name)

    @property
    def unit(self) -> str:
        """What an engine fuses, and can load only whole."""
        return f"{self.layer}/{'experts' if self.expert is not None else self.parameter.rpartition('.')[0]}"

    def is_trained(self, frozen_router: bool) -> bool:
        return self.role is Role.TRAINED and not (frozen_router and self.parameter == "mlp.gate.weight")


def module_of(name: str) -> str:
    return _EXPERT_NUMBER.sub("", name.rpartition(".")[0])


def weight_table(model: Architecture, every_expert: bool = True) -> list[Weight]:
    """Without `every_expert`, the first stands for all. A layer's weights are in the order of its parameters."""
    matrix = (model.vocab_size, model.hidden_size)
    table = [Weight(EMBEDDING, matrix, "embedding.word_embeddings.weight", ROWS)]
    for layer in range(model.num_layers):
        table += _in_layer(layer, _decoder_layer(model, layer, every_expert))
    for layer in range(model.num_layers, model.num_layers + model.mtp_layers):
        table += _in_layer(layer, _mtp_layer(model, layer, every_expert))
    table.append(_norm("model.norm", model.hidden_size, "decoder.final_layernorm"))
    table.append(Weight(HEAD, matrix, "output_layer.weight", ROWS, Role.CARRIED if model.tied_head else Role.TRAINED))
    return table


def _in_layer(layer: int, weights: Iterator[Weight]) -> Iterator[Weight]:
    return (replace(weight, name=f"model.layers.{layer}.{weight.name}", layer=layer) for weight in weights)


def _norm(module: str, size: int, trainer_module: str | None = None) -> Weight:
    return Weight(f"{module}.weight", (size,), f"{trainer_module or module}.weight", init="ones")


def _linear(module: str, rows: int, columns: int, split: int | None = None, fused: str | None = None) -> Weight:
    return Weight(f"{module}.weight", (rows, columns), f"{fused or module}.weight", split)


def _decoder_layer(model: Architecture, layer: int, every_expert: bool) -> Iterator[Weight]:
    hidden = model.hidden_size
    yield _norm("input_layernorm", hidden)
    if isinstance(model.attention, GroupedAttention):
        yield from _grouped_attention(model.attention, hidden)
    else:
        yield from _latent_attention(model.attention, hidden)
        if model.indexer and layer in model.indexer.layers:
            yield from (replace(w, role=Role.FROZEN) for w in _indexer(model.indexer, hidden, model.attention.q_rank))
    yield _norm("post_attention_layernorm", hidden)
    experts = model.experts_in(layer)
    yield from _mixture(experts, hidden, every_expert) if experts else _mlp("mlp", hidden, model.mlp_size)


def _mtp_layer(model: Architecture, layer: int, every_expert: bool) -> Iterator[Weight]:
    hidden = model.hidden_size
    yield from _decoder_layer(model, layer, every_expert)
    yield from (_norm("enorm", hidden), _norm("hnorm", hidden), _norm("shared_head.norm", hidden, "final_layernorm"))
    yield _linear("eh_proj", hidden, 2 * hidden)
    for copy in ("embed_tokens", "shared_head.head"):  # some checkpoints repeat the model's own here
        yield replace(_linear(copy, model.vocab_size, hidden), role=Role.CARRIED)


def _grouped_attention(attention: GroupedAttention, hidden: int) -> Iterator[Weight]:
    for name, heads in (("q", attention.heads), ("k", attention.kv_heads), ("v", attention.kv_heads)):
        rows = heads * attention.head_dim
        yield _linear(f"self_attn.{name}_proj", rows, hidden, ROWS, fused="self_attn.qkv_proj")
        if attention.qkv_bias:
            yield Weight(f"self_attn.{name}_proj.bias", (rows,), "self_attn.qkv_proj.bias", ROWS, init="zeros")
    if attention.qk_norm:
        yield from (_norm(f"self_attn.{name}_norm", attention.head_dim) for name in "qk")
    yield _linear("self_attn.o_proj", hidden, attention.heads * attention.head_dim, COLUMNS)


def _latent_attention(attention: LatentAttention, hidden: int) -> Iterator[Weight]:
    heads, q_rank, kv_rank = attention.heads, attention.q_rank, attention.kv_rank
    yield _linear("self_attn.q_a_proj", q_rank, hidden, fused="self_attn.down_proj")
    yield _linear("self_attn.kv_a_proj_with_mqa", kv_rank + attention.rope_dim, hidden, fused="self_attn.down_proj")
    yield _norm("self_attn.q_a_layernorm", q_rank)
    yield _norm("self_attn.kv_a_layernorm", kv_rank)
    yield _linear("self_attn.q_b_proj", heads * (attention.nope_dim + attention.rope_dim), q_rank, ROWS)
    yield _linear("self_attn.kv_b_proj", heads * (attention.nope_dim + attention.value_dim), kv_rank, ROWS)
    yield _linear("self_attn.o_proj", hidden, heads * attention.value_dim, COLUMNS)


def _indexer(indexer: Indexer, hidden: int, q_rank: int) -> Iterator[Weight]:
    module = "self_attn.indexer"
    yield _linear(f"{module}.wq_b", indexer.heads * indexer.head_dim, q_rank)
    yield _linear(f"{module}.wk", indexer.head_dim, hidden)
    yield _linear(f"{module}.weights_proj", indexer.heads, hidden)
    yield _norm(f"{module}.k_norm", indexer.head_dim)
    yield Weight(f"{module}.k_norm.bias", (indexer.head_dim,), f"{module}.k_norm.bias", init="zeros")


def _mlp(module: str, hidden: int, size: int, trainer_module: str | None = None) -> Iterator[Weight]:
    trainer_module = trainer_module or module
    for name in ("gate", "up"):
        yield _linear(f"{module}.{name}_proj", size, hidden, ROWS, fused=f"{trainer_module}.gate_up_proj")
    yield _linear(f"{module}.down_proj", hidden, size, COLUMNS, fused=f"{trainer_module}.down_proj")


def _mixture(experts: Experts, hidden: int, every_expert: bool) -> Iterator[Weight]:
    bias = "mlp.gate.e_score_correction_bias"
    yield _linear("mlp.gate", experts.count, hidden)
    yield Weight(bias, (experts.count,), bias, role=Role.FROZEN, init="zeros", float32=True)
    yield from _mlp("mlp.shared_experts", hidden, experts.shared_size)
    for expert in range(experts.count if every_expert else 1):
        for weight in _mlp(f"mlp.experts.{expert}", hidden, experts.size, "mlp.experts"):
            yield replace(weight, expert=expert)
