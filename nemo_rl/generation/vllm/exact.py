"""vLLM's settings in exact mode, which make it choose the kernels that policy/exact/kernels.py calls."""

from typing import Any

from nemo_rl.models.model import Model

# vLLM would run these two families through transformers' code, whose operations change with its version.
_LLAMA = "vllm.model_executor.models.llama:LlamaForCausalLM"
_AS_LLAMA = {"LlamaForCausalLM": {}, "Qwen2ForCausalLM": {"qkv_bias": True}}


def exact_arguments(model: Model) -> dict[str, Any]:
    """The Triton attention kernel is the same program for a prefill and for decoding, which FlashAttention is not."""
    arguments: dict[str, Any] = {"attention_backend": "TRITON_ATTN", "moe_backend": "triton"}
    if (name := model.hf_config["architectures"][0]) in _AS_LLAMA:
        arguments |= {"model_class_overrides": {name: _LLAMA}, "hf_overrides": _AS_LLAMA[name]}
    return arguments
