"""What the trainer needs to know of a model, whatever its family."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from nemo_rl.models.names import USUAL_NAMES, Names


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_context: int
    beta_fast: float  # pairs that rotate more often within the original context keep their frequency
    beta_slow: float  # pairs that rotate less often are slowed by the whole factor
    truncate: bool  # the ramp between the two starts and ends on a pair
    magnitude: float  # scales the rotated values; transformers' attention_factor
    softmax_factor: float  # scales the scores, in latent attention only


@dataclass(frozen=True)
class Rope:
    theta: float
    dim: int  # how many of a head's values are rotated; 0 in a model without positions (NoPE)
    interleaved: bool = False  # rotate neighbours (0, 1), (2, 3), ... rather than the two halves
    scaling: LinearScaling | Llama3Scaling | Yarn | None = None


@dataclass(frozen=True)
class GroupedAttention:
    """Grouped-query attention (GQA), which includes multi-head attention."""

    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    qk_norm: bool = False
    norms_span_heads: bool = False
    output_bias: bool = False
    gated: bool = False  # each head's query is followed by a gate for its output
    sinks: bool = False  # a learned score for each head, which takes a share of the softmax and has no value
    window: int = 0  # sliding window: the keys that a token sees in `windowed_layers`, itself included
    windowed_layers: frozenset[int] = frozenset()
    windowed_rope: Rope | None = None  # if those layers have their own
    softmax_factor: float = 1

    @property
    def value_dim(self) -> int:
        return self.head_dim

    @property
    def key_value_width(self) -> int:
        """The values that the KV cache holds for a token."""
        return 2 * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class Indexer:
    """DeepSeek sparse attention (DSA): a token attends to the `top_k` keys that the indexer scores highest."""

    heads: int
    head_dim: int
    top_k: int
    layers: frozenset[int]  # other layers reuse the nearest selection below them
    interleaved: bool = True  # as `Rope.interleaved`
    in_fp8: bool = False  # queries and keys are rounded as vLLM rounds them
    pool: int = 1  # this many neighbouring keys are scored as one, and the last, unfinished pool is always selected


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention (MLA)."""

    heads: int
    q_rank: int  # 0: queries are projected directly
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    norm_eps: float
    indexer: Indexer | None
    softmax_factor: float = 1

    @property
    def key_value_width(self) -> int:
        return self.kv_rank + self.rope_dim


@dataclass(frozen=True)
class LinearAttention:
    """A short convolution and a recurrent state of `key_dim` x `value_dim` for each value head."""

    name: ClassVar[str]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int
    layers: frozenset[int]

    @property
    def widths(self) -> list[int]:
        """The widths of the queries, the keys and the values."""
        return [self.key_heads * self.key_dim] * 2 + [self.value_heads * self.value_dim]


@dataclass(frozen=True)
class DeltaNet(LinearAttention):
    name = "Gated DeltaNet"
    by_head: bool = False  # the projections' rows are stored by key head, and not by kind


@dataclass(frozen=True)
class KimiDelta(LinearAttention):
    """Kimi Delta Attention (KDA): Gated DeltaNet with a decay for each row of the state."""

    name = "Kimi Delta Attention"
    lowest_log_decay: float


@dataclass(frozen=True)
class Mamba(LinearAttention):
    """Mamba-2. Its C is the query, B the key and x the value, and its groups are the key heads."""

    name = "Mamba"


@dataclass(frozen=True)
class Activation:
    """Of an MLP's units. The squared ReLU has no gate."""

    kind: Literal["swiglu", "geglu", "relu2"] = "swiglu"
    limit: float | None = None  # the gate is clamped from above, and what it gates from both sides

    @property
    def inputs(self) -> int:
        """The projections that it takes."""
        return 1 if self.kind == "relu2" else 2


SWIGLU = Activation()


@dataclass(frozen=True)
class HyperConnections:
    """Manifold-constrained hyper-connections (mHC): several residual streams, which each block reads and mixes."""

    streams: int
    iterations: int  # of Sinkhorn's algorithm, which makes the mixing matrix doubly stochastic
    eps: float


@dataclass(frozen=True)
class ClampedGate:
    """gpt-oss's clamped SwiGLU. Its experts and router have biases, and gate and up alternate in one matrix."""

    limit: float
    sharpness: float


@dataclass(frozen=True)
class Experts:
    """The MoE layers: their routed experts, their router and their shared expert."""

    count: int
    per_token: int
    size: int
    layers: frozenset[int]
    shared_size: int = 0  # 0: there is no shared expert
    scale: float = 1
    normalize: bool = True
    softmax: bool = False  # otherwise sigmoid scores, with a correction bias that only selects
    groups: int = 1
    groups_per_token: int = 1
    gated_shared: bool = False
    clamped: ClampedGate | None = None
    activation: Activation = SWIGLU
    latent_size: int = 0  # the routed experts' inputs and outputs, if they are projected to a size of their own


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
    unread_mtp_layers: int = 0  # a checkpoint may hold these too, and they are left out
    linear_attention: LinearAttention | None = None
    mlp_layers: frozenset[int] | None = None  # if set, a layer has one block: an MLP or MoE in these, else attention
    activation: Activation = SWIGLU
    hyper_connections: HyperConnections | None = None
    embedding_scale: float = 1
    norms: Literal["input", "output", "both"] = "input"  # what is normalised of each block
    centred_norms: bool = False  # a norm scales by 1 plus its weight
    score_head: bool = False  # a reward model's or a critic's head, which gives one number in place of logits
    names: Names = USUAL_NAMES

    @property
    def indexer(self) -> Indexer | None:
        return self.attention.indexer if isinstance(self.attention, LatentAttention) else None

    @property
    def routed_layers(self) -> list[int]:
        """The MoE layers, without an MTP layer."""
        return [layer for layer in range(self.num_layers) if self.experts_in(layer)]

    @property
    def route_shape(self) -> list[int] | None:
        """The shape of one token's routed experts: [MoE layers, top-k]."""
        return [len(self.routed_layers), self.experts.per_token] if self.experts and self.routed_layers else None

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    @property
    def streams(self) -> int:
        """The hidden states that a token has between two layers."""
        return self.hyper_connections.streams if self.hyper_connections else 1

    def linear_attention_in(self, layer: int) -> LinearAttention | None:
        return self.linear_attention if self.linear_attention and layer in self.linear_attention.layers else None

    def has_attention(self, layer: int) -> bool:
        """Whether the layer has softmax or linear attention."""
        return self.mlp_layers is None or layer not in self.mlp_layers

    def has_mlp(self, layer: int) -> bool:
        """Whether the layer has an MLP or experts."""
        return self.mlp_layers is None or layer in self.mlp_layers

    @property
    def softmax_layers(self) -> list[int]:
        """The layers that have keys and values for each token, without an MTP layer."""
        return [n for n in range(self.num_layers) if self.has_attention(n) and not self.linear_attention_in(n)]

    def can_start_stage(self, layer: int) -> bool:
        """Whether the layers from this one on need no selection of keys that an earlier layer has made."""
        first = next((n for n in self.softmax_layers if n >= layer), None)
        return not self.indexer or first is None or first in self.indexer.layers

    def window_in(self, layer: int) -> int:
        """The layer's sliding window, or 0 for full attention."""
        shape = self.attention
        return shape.window if isinstance(shape, GroupedAttention) and layer in shape.windowed_layers else 0
