"""An architecture that has no file here, as Megatron-Bridge describes it. Our own layers then compute it.

The description is kept in the model's config, so workers and checkpoints need no Bridge.
"""

import json
import re
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from typing import Any

from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.config.schema.engines import EngineType
from nemo_rl.models.architecture import Architecture, Experts, GroupedAttention
from nemo_rl.models.blocks import weight_table
from nemo_rl.models.hf_config import HfConfig
from nemo_rl.models.rope import read_rope
from nemo_rl.models.table import Role

KEY = "megatron_bridge"
_DESCRIBER = "nemo_rl.policy.compat.bridge"
_SECONDS = 600
# A description has the settings that differ from Megatron's defaults.
_REQUIRED = {
    "normalization": "RMSNorm", "activation_func": "silu", "gated_linear_unit": True, "add_bias_linear": False,
    "position_embedding_type": "rope",
}  # fmt: skip
_HARMLESS = re.compile(
    r".*(_dropout|_dtype|_fusion|_backend)|bf16|fp16|cp_comm_type|persist_layer_norm|make_vocab_size_divisible_by"
    r"|moe_(grouped_gemm|aux_loss_coeff|token_dispatcher_type|router_load_balancing_type)"
)
_SPANNING_NORMS = "olmoe_layer_spec"  # the only one of Bridge's custom layers that is implemented here


def ask_bridge(config: dict[str, Any]) -> dict[str, Any]:
    if not any(distributions(name="megatron-bridge")):
        raise refuse(f"policy.{KEY}", "Megatron-Bridge is not installed.", "Run `uv sync --extra bridge`.")
    with tempfile.NamedTemporaryFile() as answer:
        command = ["timeout", "--verbose", str(_SECONDS), sys.executable, "-m", _DESCRIBER, answer.name]
        done = subprocess.run(command, input=json.dumps(config), capture_output=True, text=True)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise _refusal(f"Megatron-Bridge cannot describe this model: {cause}.")
        return dict(json.load(answer))


def read(config: HfConfig, engine: EngineType) -> Architecture:
    settings, tensors = dict(config.get(KEY)["settings"]), config.get(KEY)["tensors"]
    if other := [name for name, value in _REQUIRED.items() if settings.pop(name, None) != value]:
        raise _refusal(f"Our layers have only {other[0]} = {_REQUIRED[other[0]]}.")
    take, layers = settings.pop, frozenset(range(settings["num_layers"]))
    hidden, heads = take("hidden_size"), take("num_attention_heads")
    spans = settings.get("transformer_layer_spec") == _SPANNING_NORMS and bool(take("transformer_layer_spec"))
    window = take("window_size", [-1])[0] + 1
    attention = GroupedAttention(
        heads,
        take("num_query_groups", heads),
        take("kv_channels", hidden // heads),
        qkv_bias=take("add_qkv_bias", False),
        qk_norm=take("qk_layernorm", False),
        norms_span_heads=spans,
        window=window,
        windowed_layers=layers,
    )
    config.require(clip_qkv=None)  # which Bridge overlooks
    config.values.setdefault("rope_theta", take("rotary_base", 10_000))
    rope = read_rope(config, attention.head_dim, take("rotary_interleaved", False), take("rotary_percent", None))
    experts = _experts(config, settings, layers) if "num_moe_experts" in settings else None
    sizes = take("vocab_size"), hidden, take("ffn_hidden_size") * (not experts), take("num_layers")
    scales = take("layernorm_epsilon", 1e-5), take("init_method_std", 0.02)
    tied, context = take("share_embeddings_and_output_weights", True), take("seq_length", 1024)
    model = Architecture(*sizes, *scales, tied, context, rope, attention, experts)

    if unknown := [name for name in settings if not _HARMLESS.fullmatch(name)]:
        raise _refusal(f"Megatron-Bridge sets {unknown[0]} = {settings[unknown[0]]}, which our layers lack.")
    ours = (weight.name for weight in weight_table(model, every_expert=False) if weight.role is not Role.CARRIED)
    if unmapped := [name for name in ours if re.sub(r"\.\d+\.", ".*.", name) not in tensors]:
        raise _refusal(f"Our layers need {unmapped[0]}, which Megatron-Bridge knows by another name.")
    return model


def _experts(config: HfConfig, settings: dict[str, Any], layers: frozenset[int]) -> Experts:
    take = settings.pop
    config.require(norm_topk_prob=(normalize := not take("moe_router_pre_softmax", False)))
    count, per_token = take("num_moe_experts"), take("moe_router_topk", 2)
    size = take("moe_ffn_hidden_size", settings["ffn_hidden_size"])
    return Experts(count, per_token, size, layers, normalize=normalize, softmax=True)


def _refusal(cause: str) -> RecipeError:
    return refuse(
        f"policy.{KEY}", f"Refused: {cause}", "Use another model, or policy.model_family (docs/extending.md)."
    )
