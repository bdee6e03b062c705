"""What the trainer needs to know of a model, whatever its family."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class Rope:
    theta: float
    dim: int
    interleaved: bool = False  # rotate neighbours (0, 1), (2, 3), ... rather than the two halves
    scaling: Llama3Scaling | None = None


@dataclass(frozen=True)
class GroupedAttention:
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    qk_norm: bool = False

    @property
    def value_dim(self) -> int:
        return self.head_dim

    @property
    def key_value_width(self) -> int:
        """Of what attention keeps of a token."""
        return 2 * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class Indexer:
    """Sparse attention: a token attends to the `top_k` keys that the indexer scores highest."""

    heads: int
    head_dim: int
    top_k: int
    layers: frozenset[int]  # the others reuse the nearest selection below them


@dataclass(frozen=True)
class LatentAttention:
    heads: int
    q_rank: int
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    norm_eps: float
    indexer: Indexer | None

    @property
    def key_value_width(self) -> int:
        return self.kv_rank + self.rope_dim


@dataclass(frozen=True)
class Experts:
    """Sigmoid routing with a correction bias, beside a shared expert."""

    count: int
    per_token: int
    size: int
    shared_size: int
    scale: float
    normalize: bool
    layers: frozenset[int]


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    norm_eps: float
    init_std: float
    tied_head: bool
    context: int
    rope: Rope
    attention: GroupedAttention | LatentAttention
    experts: Experts | None = None
    mtp_layers: int = 0  # multi-token prediction; they are numbered on from the last layer

    @property
    def indexer(self) -> Indexer | None:
        return self.attention.indexer if isinstance(self.attention, LatentAttention) else None

    @property
    def routed_layers(self) -> list[int]:
        """Without an MTP layer."""
        return [layer for layer in range(self.num_layers) if self.experts_in(layer)]

    @property
    def route_shape(self) -> list[int] | None:
        """Of one token's choices of experts."""
        return [len(self.routed_layers), self.experts.per_token] if self.experts and self.routed_layers else None

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None
