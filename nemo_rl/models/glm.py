"""GLM-4.7-Flash: latent attention and a mixture of experts. GLM-5, 5.1 and 5.2 add an indexer, for sparse attention."""

from nemo_rl.models.architecture import Architecture, Experts, Indexer, LatentAttention
from nemo_rl.models.hf_config import HfConfig, read_decoder, read_rope

# The layers implement these values. vLLM would default some of them otherwise.
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "rope_interleave": True, "n_group": 1, "topk_group": 1}


def glm47_flash(config: HfConfig, engine: str) -> Architecture:
    return _read_latent_decoder(config, engine, indexer=None, default_scale=1.8)


def glm5(config: HfConfig, engine: str) -> Architecture:
    config.require(indexer_rope_interleave=True)
    config.values["indexer_rope_interleave"] = True
    kinds = config.per_layer("indexer_types", ["full", "shared"], lambda layer: _indexer_type(config, layer))
    if kinds[0] != "full":
        raise config.error("indexer_types", "the first layer has no earlier index to share.")
    config.values.pop("layer_types", None)  # transformers derives it, under a name that changes between versions
    indexer = Indexer(
        heads=config.size("index_n_heads"),
        head_dim=config.size("index_head_dim", least=config.size("qk_rope_head_dim")),
        top_k=config.size("index_topk"),
        layers=_layers_of_kind(config, kinds, "full"),
    )
    return _read_latent_decoder(config, engine, indexer, default_scale=2.5)


def _indexer_type(config: HfConfig, layer: int) -> str:
    if pattern := config.get("index_topk_pattern"):
        return {"F": "full", "S": "shared"}.get(pattern[layer], pattern[layer]) if layer < len(pattern) else "missing"
    distance = max(layer - config.size("index_skip_topk_offset", 2, least=0) + 1, 0)
    return "shared" if distance % config.size("index_topk_freq", 1) else "full"


def _layers_of_kind(config: HfConfig, kinds: list[str], kind: str) -> frozenset[int]:
    """An MTP layer always has experts, and an indexer of its own."""
    mtp = [kind] * config.size("num_nextn_predict_layers", 0, least=0)
    return frozenset(layer for layer, entry in enumerate(kinds + mtp) if entry == kind)


def _read_latent_decoder(config: HfConfig, engine: str, indexer: Indexer | None, default_scale: float) -> Architecture:
    config.require(attention_bias=False, moe_layer_freq=1, **_FIXED)
    config.values |= _FIXED
    attention = LatentAttention(
        heads=config.size("num_attention_heads"),
        q_rank=config.size("q_lora_rank"),
        kv_rank=config.size("kv_lora_rank"),
        nope_dim=config.size("qk_nope_head_dim"),
        rope_dim=config.size("qk_rope_head_dim"),
        value_dim=config.size("v_head_dim"),
        # transformers fixes the latents' epsilon, vLLM takes the config's; the trainer matches the engine in use.
        norm_eps=1e-6 if engine == "transformers" else config.number("rms_norm_eps", 1e-5),
        indexer=indexer,
    )
    config.known.add("num_key_value_heads")
    config.values["num_key_value_heads"] = attention.heads
    return read_decoder(
        config,
        1e-5,
        attention=attention,
        rope=read_rope(config, attention.rope_dim, interleaved=True),
        experts=_read_experts(config, default_scale),
        mtp_layers=config.size("num_nextn_predict_layers", 0, least=0),
    )


def _read_experts(config: HfConfig, default_scale: float) -> Experts:
    dense = config.size("first_k_dense_replace", least=0)
    # vLLM reads the count and transformers the list, so the list is rebuilt when a recipe changes the count.
    if "first_k_dense_replace" in config.overrides and "mlp_layer_types" not in config.overrides:
        config.values.pop("mlp_layer_types", None)
    kinds = config.per_layer("mlp_layer_types", ["dense", "sparse"], lambda i: "dense" if i < dense else "sparse")
    if any((kind == "dense") != (layer < dense) for layer, kind in enumerate(kinds)):
        raise config.error("mlp_layer_types", f"mlp_layer_types disagrees with first_k_dense_replace = {dense}.")
    config.values["n_shared_experts"] = config.size("n_shared_experts", 1)
    size, per_token = config.size("moe_intermediate_size"), config.size("num_experts_per_tok")
    config.values["routed_scaling_factor"] = config.number("routed_scaling_factor", default_scale)
    config.values["norm_topk_prob"] = bool(config.get("norm_topk_prob", True))
    return Experts(
        count=config.size("n_routed_experts", least=max(per_token, 2)),
        per_token=per_token,
        size=size,
        shared_size=size * config.size("n_shared_experts"),
        scale=config.values["routed_scaling_factor"],
        normalize=config.values["norm_topk_prob"],
        layers=_layers_of_kind(config, kinds, "sparse"),
    )
