"""A model family from outside the package: policy.model_family=examples/custom/mistral_family.py:mistral"""

from nemo_rl.models import Architecture, EngineType, HfConfig, read_decoder, read_grouped_attention


def mistral(config: HfConfig, engine: EngineType) -> Architecture:
    """Llama's layers, with sliding-window attention in each of them if the config has a window."""
    window = config.fixed("sliding_window", config.get("sliding_window"))  # transformers would default to 4096
    layers = range(config.size("num_hidden_layers")) if window else ()
    attention = read_grouped_attention(config, window=window or 0, windowed_layers=frozenset(layers))
    return read_decoder(config, default_norm_eps=1e-6, **attention)
