"""The arguments that vLLM starts with. planning/vllm_arguments.py has the table of those that users may not set."""

import hashlib
import json
import math
import tempfile
from pathlib import Path
from typing import Any, get_args

from vllm import AsyncEngineArgs, ModelRegistry
from vllm.config.lora import MaxLoRARanks
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from nemo_rl.config.problems import refuse
from nemo_rl.config.tree import merged
from nemo_rl.distributed.caches import node_cache
from nemo_rl.generation.engine import EngineRank, EngineSpec
from nemo_rl.generation.vllm.exact import exact_arguments
from nemo_rl.generation.vllm.extension import TRANSPORT
from nemo_rl.generation.vllm.indexer import CAPTURE_ARGUMENTS
from nemo_rl.models.families import unknown_to
from nemo_rl.models.model import Model
from nemo_rl.planning.engines import fp8_cache_of
from nemo_rl.planning.vllm_arguments import argument_problems

# Both features assume that a rank's peers are on other GPUs.
_SHARED_GPU_DEFAULTS = {"disable_custom_all_reduce": True, "attention_config": {"sparse_mla_shard_q": False}}
_TIME_LIMITS = (
    "distributed_timeout_seconds",
    "cpu_distributed_timeout_seconds",
    "data_parallel_coordinator_startup_timeout_seconds",
)
# A quantised base keeps its activations, as in the trainer. Marlin does that for every form, and takes adapters.
_WEIGHT_ONLY_DEFAULTS = {"linear_backend": "marlin", "moe_backend": "marlin"}
_CPU_DEFAULTS = {"kv_cache_memory_bytes": 512 << 20, "kernel_config": {"enable_jit_warmup": False}}


def engine_arguments(spec: EngineSpec, rank: EngineRank) -> AsyncEngineArgs:
    if not spec.on_gpus and not current_platform.is_cpu():
        remedy = "Use transformers, or set vLLM up for a CPU as docs/generation.md describes."
        raise refuse("policy.generation.backend", "The installed vLLM cannot run on a CPU.", remedy)
    if spec.model.family:
        load_general_plugins()  # which may register the model
        if (name := spec.model.hf_config["architectures"][0]) not in ModelRegistry.get_supported_archs():
            raise unknown_to("vLLM", name)
    config, model = spec.config.vllm_cfg, spec.model.architecture
    ranks = config.tensor_parallel_size * config.pipeline_parallel_size
    plain_cache = spec.precision if model.indexer else "auto"  # with an indexer, "auto" means FP8 on Blackwell
    returns_routed_experts = bool({"routed_experts", "selections"} & set(spec.replay_kinds))  # they travel together
    arguments: dict[str, Any] = {
        "model": str(_model_folder(spec)),
        "load_format": "dummy",
        "generation_config": "vllm",
        "skip_tokenizer_init": not spec.may_stop_at_strings,
        "dtype": spec.precision,
        "logprobs_mode": config.logprobs_mode,
        "max_model_len": config.max_model_len,
        "gpu_memory_utilization": spec.limits.share_of_gpu if spec.limits else config.gpu_memory_utilization,
        "enforce_eager": config.enforce_eager,
        "enable_prefix_caching": returns_routed_experts or config.enable_prefix_caching,
        "enable_return_routed_experts": returns_routed_experts,
        "return_sampling_mask": "kept_sets" in spec.replay_kinds,
        "kv_cache_dtype": plain_cache if config.kv_cache_dtype == "auto" else fp8_cache_of(config, model),
        "enable_sleep_mode": spec.on_gpus and spec.offload in ("cache", "everything"),
        "tensor_parallel_size": config.tensor_parallel_size,
        "pipeline_parallel_size": config.pipeline_parallel_size,
        "enable_expert_parallel": config.expert_parallel_size > 1,
        "distributed_executor_backend": "mp" if ranks > 1 else "uni",
        "weight_transfer_config": {"backend": TRANSPORT},
        "worker_extension_cls": "nemo_rl.generation.vllm.extension.RefitExtension",
    }
    if (lora := spec.loading.lora) and (modules := adapted_modules(spec.model)):
        arguments |= {
            "enable_lora": True,
            "max_lora_rank": min(rank for rank in get_args(MaxLoRARanks) if rank >= max(lora.rank, 8)),
            "lora_target_modules": modules,
            "enable_moe_shared_loras": lora.shared_outer,
        }
    if spec.asynchrony.in_flight:
        arguments["scheduling_policy"] = "priority"  # a refit's probe must not wait behind the next steps' rollouts
    if rank.data_parallel_size > 1:
        arguments |= {
            "data_parallel_size": rank.data_parallel_size,
            "data_parallel_rank": rank.engine,
            "data_parallel_external_lb": True,
            "data_parallel_address": rank.leader,
            "data_parallel_rpc_port": rank.ports[0],
        }
    if rank.nodes > 1:
        arguments |= {
            "nnodes": rank.data_parallel_size * rank.nodes,
            "node_rank": rank.engine * rank.nodes + rank.node,
            "master_addr": rank.leader,
            "master_port": rank.ports[1],
        }
    assert all(any(argument_problems({name: True})) for name in arguments), "vllm_kwargs would be silently overridden"
    if spec.draft_folder:  # vLLM reads it once, and keeps it through a sleep that discards the policy's weights
        own = {"model": str(spec.draft_folder), "draft_load_config": {"load_format": "auto"}}
        arguments["speculative_config"] = spec.config.speculation | own
        kept = spec.config.engine_kwargs.get("sleep_preserve_parameter_names") or ()
        arguments["sleep_preserve_parameter_names"] = [*kept, "draft.*"]
        arguments["worker_extension_cls"] = "nemo_rl.generation.vllm.drafts.EagleExtension"
    if spec.config.exact:  # the plan has refused these in `vllm_kwargs`
        arguments |= exact_arguments(spec.model)
    if limits := spec.limits:  # the plan has taken these from `vllm_kwargs`, if they are there
        arguments["max_num_seqs"], arguments["max_num_batched_tokens"] = limits.sequences, limits.batched_tokens
        arguments["kv_cache_memory_bytes"] = limits.cache_bytes
    return AsyncEngineArgs(**merged(_defaults(spec), spec.config.vllm_kwargs or {}) | arguments)


def _defaults(spec: EngineSpec) -> dict[str, Any]:
    """The arguments that `vllm_kwargs` may override."""
    defaults: dict[str, Any] = dict.fromkeys(_TIME_LIMITS, math.ceil(spec.cluster.timeout_s))
    defaults["scheduler_cls"] = "nemo_rl.generation.vllm.scheduler.scheduler"
    defaults["disable_log_stats"] = not spec.config.speculation
    if type(spec.tokenizer).__module__.startswith("transformers_modules."):  # the recipe has trusted its code
        defaults["trust_remote_code"] = True
    defaults |= CAPTURE_ARGUMENTS if "selections" in spec.replay_kinds else {}
    defaults |= _SHARED_GPU_DEFAULTS if spec.cluster.ranks_per_gpu > 1 else {}
    if spec.loading.quantisation and spec.on_gpus and not spec.config.in_fp8:
        defaults |= _WEIGHT_ONLY_DEFAULTS
    return defaults | ({} if spec.on_gpus else _CPU_DEFAULTS)


def _model_folder(spec: EngineSpec) -> Path:
    """A folder with a config and no weights, named by its contents, since vLLM's compile cache goes by the path."""
    hf_config = dict(spec.model.hf_config)
    if held := spec.loading.quantisation:
        table = [weight for weights in spec.model.outline.values() for weight in weights]
        hf_config["quantization_config"] = held.hf_config(table)
    with tempfile.TemporaryDirectory(dir=node_cache()) as scratch:
        draft = Path(scratch)
        (draft / "config.json").write_text(json.dumps(hf_config, sort_keys=True))
        if spec.may_stop_at_strings:
            spec.tokenizer.save_pretrained(draft)
        files = sorted(filter(Path.is_file, draft.iterdir()))
        folder = node_cache() / f"model-{hashlib.sha256(b''.join(map(Path.read_bytes, files))).hexdigest()[:16]}"
        folder.mkdir(exist_ok=True)
        for file in files:  # each is replaced whole, as other engines may be reading them
            file.replace(folder / file.name)
    return folder


def adapted_modules(model: Model) -> list[str]:
    """The modules that vLLM wraps for LoRA."""
    adapted = (w for w in model.served_outline if model.lora and model.lora.adapts(w) and not model.lora.merges(w))
    return sorted({w.module.rpartition(".")[2] if w.expert is None else "experts" for w in adapted})
