"""Two repairs to vLLM's layer-wise reload of quantised experts, each of which saves memory."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.reload import layerwise


def finish_experts(model: nn.Module, last_name: str) -> None:
    """Call this after a bucket. A layer's experts arrive together, so all are whole but those of its last tensor."""
    for name, experts in _experts(model):
        # vLLM counts padding as still to come, and would keep a copy of every layer until the refit ends.
        is_arriving = last_name.startswith(name.removesuffix("routed_experts"))
        if not is_arriving and (info := layerwise.get_layerwise_info(experts)).load_numel > 0:
            layerwise._layerwise_process(experts, info)
    share_scales(model)


def share_scales(model: nn.Module) -> None:
    """A reloaded kernel keeps a second copy of its scales, which no checksum covers and sleeping does not free."""
    for _, experts in _experts(model):
        config = experts.quant_method.moe_quant_config
        for name, parameter in experts.named_parameters(recurse=False):
            if "_weight_scale" in name and not parameter.is_meta and config.w1_scale is not None:  # or it dequantised
                (config.w1_scale if name.startswith("w13") else config.w2_scale).data = parameter.data


def _experts(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, module) for name, module in model.named_modules() if isinstance(module, RoutedExperts))
