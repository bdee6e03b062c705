"""DeepSeek-V3, which Moonlight and Kimi-K2 are too: latent attention, and sigmoid routing. V3.2 adds an indexer."""

from dataclasses import replace

from nemo_rl.config.schema.engines import EngineType
from nemo_rl.models.architecture import Architecture, Experts, Indexer, LatentAttention, Yarn
from nemo_rl.models.hf_config import HfConfig, read_decoder
from nemo_rl.models.rope import read_rope


def v3(config: HfConfig, engine: EngineType) -> Architecture:
    config.fixed("model_type", "deepseek_v3")  # transformers knows no kimi_k2
    return _deepseek(config, engine, None)


def v32(config: HfConfig, engine: EngineType) -> Architecture:
    config.require(indexer_rope_interleave=False)
    return _deepseek(config, engine, read_indexer(config, ["full"] * config.size("num_hidden_layers"), False))


def _deepseek(config: HfConfig, engine: EngineType, indexer: Indexer | None) -> Architecture:
    experts = read_sigmoid_experts(config, default_scale=2.5, default_groups=(8, 4))
    return read_latent_decoder(config, engine, experts, indexer, default_norm_eps=1e-6)


def read_indexer(config: HfConfig, kinds: list[str], interleaved: bool) -> Indexer:
    config.size("q_lora_rank")  # the indexer's queries come from that latent
    config.values.pop("layer_types", None)  # transformers derives it, under a name that changes between versions
    heads, head_dim = config.size("index_n_heads"), config.size("index_head_dim", least=config.size("qk_rope_head_dim"))
    return Indexer(heads, head_dim, config.size("index_topk"), _layers_of_kind(config, kinds, "full"), interleaved)


def read_latent_decoder(
    config: HfConfig, engine: EngineType, experts: Experts, indexer: Indexer | None, default_norm_eps: float
) -> Architecture:
    config.require(attention_bias=False, rope_interleave=True)
    config.fixed("rope_interleave", True)
    rope = read_rope(config, config.size("qk_rope_head_dim"), interleaved=True)
    mscale, all_dim = (config.values["rope_parameters"].get(name) for name in ("mscale", "mscale_all_dim"))
    is_plain = (mscale and all_dim) or (not all_dim and mscale in (None, 1))
    if isinstance(rope.scaling, Yarn) and not (engine.latent_yarn_variants or (is_plain and rope.scaling.truncate)):
        cause = "under latent attention, vLLM reads YaRN's truncate, or an mscale without the other, in its own way."
        raise config.lacks("rope_scaling", cause)
    attention = LatentAttention(
        heads=config.size("num_attention_heads"),
        q_rank=0 if config.values.get("q_lora_rank", 0) is None else config.size("q_lora_rank"),
        kv_rank=config.size("kv_lora_rank"),
        nope_dim=config.size("qk_nope_head_dim"),
        rope_dim=rope.dim,
        value_dim=config.size("v_head_dim"),
        norm_eps=engine.latent_norm_eps or config.number("rms_norm_eps", default_norm_eps),
        indexer=indexer and replace(indexer, in_fp8=engine.fp8_kernels),
        softmax_factor=rope.scaling.softmax_factor if isinstance(rope.scaling, Yarn) else 1,
    )
    config.known.add("num_key_value_heads")
    config.fixed("num_key_value_heads", attention.heads)
    parts = {"attention": attention, "rope": rope, "experts": experts, "mtp_layers": mtp_layers(config)}
    return read_decoder(config, default_norm_eps, **parts)


def read_sigmoid_experts(config: HfConfig, default_scale: float, default_groups: tuple[int, int] = (1, 1)) -> Experts:
    """DeepSeek's MoE: sigmoid scores, a correction bias, group-limited routing and shared experts."""
    routing = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    config.require(moe_layer_freq=1, **routing)
    config.values |= routing
    experts = read_sigmoid_routing(config, _sparse_layers(config), default_scale, default_groups)
    return replace(
        experts, shared_size=experts.size * config.fixed("n_shared_experts", config.size("n_shared_experts", 1))
    )


def read_sigmoid_routing(
    config: HfConfig, layers: frozenset[int], default_scale: float, default_groups: tuple[int, int] = (1, 1)
) -> Experts:
    """The routed experts alone."""
    size, per_token = config.size("moe_intermediate_size"), config.size("num_experts_per_tok")
    count = config.size("n_routed_experts", least=max(per_token, 2))
    groups, chosen = (
        config.fixed(name, config.size(name, default))
        for name, default in zip(("n_group", "topk_group"), default_groups, strict=True)
    )
    if count % groups or count < 2 * groups or not per_token <= chosen * count // groups <= count:
        cause = f"a token cannot take {per_token} of {count} experts from {chosen} of {groups} equal groups."
        raise config.error("n_group", cause)
    return Experts(
        count=count,
        per_token=per_token,
        size=size,
        scale=config.fixed("routed_scaling_factor", config.number("routed_scaling_factor", default_scale)),
        normalize=config.fixed("norm_topk_prob", bool(config.get("norm_topk_prob", True))),
        layers=layers,
        groups=groups,
        groups_per_token=chosen,
    )


def mtp_layers(config: HfConfig) -> int:
    return config.size("num_nextn_predict_layers", 0, least=0)


def _sparse_layers(config: HfConfig) -> frozenset[int]:
    dense = config.size("first_k_dense_replace", least=0)
    # vLLM reads the count and transformers the list, so the list is rebuilt when a recipe changes the count.
    if "first_k_dense_replace" in config.overrides and "mlp_layer_types" not in config.overrides:
        config.values.pop("mlp_layer_types", None)
    kinds = config.per_layer("mlp_layer_types", ["dense", "sparse"], lambda i: "dense" if i < dense else "sparse")
    if any((kind == "dense") != (layer < dense) for layer, kind in enumerate(kinds)):
        raise config.error("mlp_layer_types", f"mlp_layer_types disagrees with first_k_dense_replace = {dense}.")
    return _layers_of_kind(config, kinds, "sparse")


def _layers_of_kind(config: HfConfig, kinds: list[str], kind: str) -> frozenset[int]:
    """An MTP layer is always an MoE layer, and has its own indexer."""
    return frozenset(layer for layer, entry in enumerate(kinds + [kind] * mtp_layers(config)) if entry == kind)
