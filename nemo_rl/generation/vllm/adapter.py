"""Loading the policy's LoRA adapter inside a vLLM worker."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.lora.request import LoRARequest, _TensorLoRARequest

from nemo_rl.generation.factors import by_module
from nemo_rl.models.lora import Lora
from nemo_rl.models.names import names_of

REQUEST = LoRARequest("policy", 1, "in-memory")
_STACKED_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def replace_adapter(worker: Any, lora: Lora, tensors: dict[str, Tensor]) -> None:
    names = names_of(worker.model_config.hf_config.model_type)
    named = {
        f"base_model.model.{names.published(module)}.lora_{kind}.weight": factor
        for module, pair in _with_vllm_names(tensors, lora.shared_outer)
        for kind, factor in zip("AB", pair, strict=True)
    }
    config = {"r": lora.rank, "lora_alpha": lora.alpha, "target_modules": []}
    worker.remove_lora(REQUEST.lora_int_id)
    worker.add_lora(
        _TensorLoRARequest(REQUEST.name, REQUEST.lora_int_id, REQUEST.path, _lora_tensors=named, _peft_config=config)
    )


def _with_vllm_names(tensors: dict[str, Tensor], shared_outer: bool) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    """vLLM needs all three projections of an expert, so a projection without an adapter gets one of zeros."""
    pairs = by_module(tensors)
    local_experts = sorted({int(match[1]) for name in tensors if (match := re.search(r"\.experts\.(\d+)\.", name))})
    yield from ((module, pair) for module, pair in pairs.items() if ".experts." not in module)
    for experts in {module.rpartition(".")[0] for module in pairs if ".experts." in module}:
        a, b = pairs.get(f"{experts}.up_proj") or pairs[f"{experts}.down_proj"]
        opposite = b.new_zeros(b.mT.shape), a.new_zeros(a.mT.shape)
        for name, stacked_name in _STACKED_NAMES.items():
            pair = pairs.get(f"{experts}.{name}", opposite)
            if shared_outer:
                yield f"{experts}.{stacked_name}", pair
            else:
                yield from ((f"{experts}.{n}.{name}", (a, b)) for n, a, b in zip(local_experts, *pair, strict=True))


def adapter_buffers(model: nn.Module) -> list[Tensor]:
    """The stacked A and B buffers that vLLM's LoRA kernels read."""
    wrappers = (module for module in model.modules() if isinstance(module, BaseLayerWithLoRA))
    return [buffer for wrapper in wrappers for buffer in (*wrapper.lora_a_stacked, *wrapper.lora_b_stacked)]


@contextmanager
def unwrapped(model: nn.Module) -> Iterator[None]:
    """Takes vLLM's LoRA wrappers off. They rename the parameters, and the GLM loaders skip a name they do not find."""
    children = ((parent, name, child) for parent in model.modules() for name, child in parent._modules.items())
    wrapped = [(parent, name, child) for parent, name, child in children if isinstance(child, BaseLayerWithLoRA)]
    prefixes = {m: m.lora_base_layer_prefix for m in model.modules() if "lora_base_layer_prefix" in vars(m)}
    for parent, name, wrapper in wrapped:
        parent._modules[name] = wrapper.base_layer
    if wrapped:
        _name_loaders(model)
    for module in prefixes:
        vars(module)["lora_base_layer_prefix"] = ""
    yield
    for parent, name, wrapper in wrapped:
        parent._modules[name] = wrapper
    for module, prefix in prefixes.items():
        vars(module)["lora_base_layer_prefix"] = prefix


def _name_loaders(model: nn.Module) -> None:
    """Under LoRA, vLLM reloads layer by layer, and asks each loader for its name. MiniMax's norms' have none."""
    for parameter in model.parameters():
        if isinstance(loader := vars(parameter).get("weight_loader"), partial):
            vars(loader).setdefault("__name__", "partial_loader")
