"""What `vllm_kwargs` may hold."""

import ast
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nemo_rl.config.problems import Problem
from nemo_rl.models.model import unknown_key

_KWARGS, _VLLM = "policy.generation.vllm_kwargs", "policy.generation.vllm_cfg"
_SAME_NAME = """
tensor_parallel_size pipeline_parallel_size gpu_memory_utilization max_model_len enforce_eager enable_prefix_caching
kv_cache_dtype logprobs_mode
"""
_KEYS_OF_OURS = {name: f"{_VLLM}.{name}" for name in _SAME_NAME.split()} | {
    "dtype": f"{_VLLM}.precision",
    "data_parallel_size": f"{_VLLM}.expert_parallel_size",
    "enable_expert_parallel": f"{_VLLM}.expert_parallel_size",
    "model": "policy.model_name",
    "hf_overrides": "policy.hf_config_overrides",
    "tokenizer": "policy.tokenizer.name",
    "seed": "grpo.seed",
    "scheduling_policy": "grpo.async_grpo",
}
_OF_LORA = """
enable_lora max_lora_rank max_expert_lora_rank lora_dtype lora_target_modules enable_moe_shared_loras
fully_sharded_loras
"""
_FEATURES_OF_OURS = dict.fromkeys(_OF_LORA.split(), "policy.megatron_cfg.peft") | {
    "quantization": f"{_VLLM}.precision",
    "quantization_config": f"{_VLLM}.precision",
    "enable_return_routed_experts": "policy.router_replay.enabled",
    "return_sampling_mask": "policy.sampling_replay.enabled",
}
_SET_BY_US = """
load_format weight_transfer_config worker_extension_cls generation_config distributed_executor_backend enable_sleep_mode
skip_tokenizer_init nnodes node_rank master_addr master_port data_parallel_rank data_parallel_external_lb
data_parallel_address data_parallel_rpc_port
"""
_REFUSED = dict.fromkeys([*_KEYS_OF_OURS, *_SET_BY_US.split()], "refits depend on this argument") | {
    "enable_eplb": "refits cannot follow experts that move",
}
_LIMITS = ("max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes")


def given_limits(kwargs: dict[str, Any]) -> dict[str, int]:
    """The valid limits among the arguments. YAML reads 2e10 as a float."""
    numbers = {name: value for name in _LIMITS if type(value := kwargs.get(name)) in (int, float)}
    return {name: int(value) for name, value in numbers.items() if value and value > 0 and value % 1 == 0}


def limit_problems(kwargs: dict[str, Any], max_model_len: int) -> Iterator[Problem]:
    given = given_limits(kwargs)
    for name in (name for name in _LIMITS if kwargs.get(name) is not None and name not in given):
        yield Problem(f"{_KWARGS}.{name}", "It is not a whole number above 0.", "Give one, with no unit, or remove it.")
    needs = {"max_num_seqs, a token for each sequence": given.get("max_num_seqs", 1)}
    if kwargs.get("enable_chunked_prefill") is False:
        needs["max_model_len, as chunked prefill is off"] = max_model_len
    for reason, least in needs.items():
        if given.get("max_num_batched_tokens", least) < least:
            yield Problem(f"{_KWARGS}.max_num_batched_tokens", f"vLLM needs {reason}.", f"Use at least {least}.")


def argument_problems(kwargs: dict[str, Any]) -> Iterator[Problem]:
    for name, value in kwargs.items():
        key = f"{_KWARGS}.{name}"
        if ours := _KEYS_OF_OURS.get(name):
            moved = [{key: ..., ours: value}] if name in (*_SAME_NAME.split(), "seed", "dtype") else []
            yield Problem(key, f"Refused: {_REFUSED[name]}.", f"Use {ours}.", fixes=tuple(moved))
        elif name in _FEATURES_OF_OURS and value:
            yield Problem(key, "Refused: refits depend on this argument.", f"Use {_FEATURES_OF_OURS[name]}.")
        elif name in _REFUSED and (value or name in _SET_BY_US.split()):
            yield Problem(key, f"Refused: {_REFUSED[name]}.", "Remove it.")
        elif (known := vllms_arguments()) and name not in known:
            yield unknown_key(_KWARGS, name, value, known, "This is an unknown key to vLLM.")


@cache
def vllms_arguments() -> frozenset[str]:
    """The names, from vLLM's source, since importing vLLM would import torch. Empty if it is not installed."""
    if (package := find_spec("vllm")) is None:
        return frozenset()
    source = ast.parse((Path(str(package.origin)).parent / "engine" / "arg_utils.py").read_bytes())
    classes = (node for node in source.body if isinstance(node, ast.ClassDef) and node.name.endswith("EngineArgs"))
    return frozenset(ast.unparse(node.target) for c in classes for node in c.body if isinstance(node, ast.AnnAssign))
