"""Which matrices an engine is sent quantised, their bytes, and whether vLLM can hold them so."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.generation import GenerationConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models.fp8 import BLOCK, rollout_modules
from nemo_rl.models.locations import GROUP
from nemo_rl.models.model import Model
from nemo_rl.models.quantised import ITEM_BYTES, Quantisation
from nemo_rl.models.saved import BASE_PRECISION
from nemo_rl.models.table import COLUMNS, Weight
from nemo_rl.models.targets import has_interleaved_experts
from nemo_rl.planning.fp8 import fp8_modules, fp8_problems

_VLLM = "policy.generation.vllm_cfg"
_PRECISION = f"{_VLLM}.precision"
_MARLIN_TILE = 128  # of the hidden size, which its kernel for experts cannot pad


def engine_quantisation(generation: GenerationConfig, model: Model) -> Quantisation | None:
    """The matrices that a refit sends as values and scales. The rest of a quantised base is sent dequantised."""
    if (base := model.quantisation) is None:
        return Quantisation("fp8", fp8_modules(generation, model)) if generation.in_fp8 else None
    has_kernels = generation.engine.fp8_kernels and generation.vllm_cfg.precision != "float32"
    if base.form == "nf4" or not (has_kernels or generation.in_fp8):
        return None
    weights = [w for w in model.served_outline if not (model.lora and model.lora.merges(w))]
    modules = base.modules & rollout_modules(weights, generation.vllm_cfg, model.architecture.num_layers)
    if base.form == "mxfp4" and any(base.covers(w) and w.module not in modules for w in model.served_outline):
        return None  # vLLM has all layers' experts in MXFP4, or none
    return replace(base, modules=modules) if modules else None


def sent_bytes(policy: PolicyConfig, model: Model) -> Callable[[Weight], int]:
    """Gives the bytes of a whole weight in a refit, with its scales."""
    quantisation = engine_quantisation(policy.generation, model)

    def size(weight: Weight) -> int:
        if quantisation and quantisation.covers(weight):
            return sum(own.size * ITEM_BYTES[str(own.dtype)] for own in quantisation.stored_tensors(weight))
        return weight.size * (4 if weight.float32 else policy.engine_item_bytes)

    return size


def held_bytes(policy: PolicyConfig, model: Model) -> Callable[[Weight], int]:
    """Gives the bytes of a whole weight in an engine. One that has no kernels for a form dequantises it."""
    if policy.generation.engine.fp8_kernels:
        return sent_bytes(policy, model)
    return lambda weight: weight.size * policy.engine_item_bytes


def quantisation_problems(generation: GenerationConfig, model: Model) -> Iterator[Problem]:
    yield from fp8_problems(generation, model)
    held = engine_quantisation(generation, model)
    if (base := model.quantisation) is None:
        yield from _shard_problems(generation, model, held) if held else ()
        return
    if generation.in_fp8 and base.form != "fp8":
        cause = f"The base is in {base.form}, and FP8 would round it a second time."
        yield Problem(_PRECISION, cause, f"Remove {_PRECISION}.", (BASE_PRECISION,), ({_PRECISION: ...},))
        return
    if not (held and generation.engine.fp8_kernels):
        return
    if base.form == "fp8" and base.is_published and not generation.in_fp8:
        cause = "With bfloat16 activations, vLLM would round the scales of a checkpoint that is published in FP8."
        yield Problem(_PRECISION, cause, f"Set {_PRECISION} to fp8.", (BASE_PRECISION,), ({_PRECISION: "fp8"},))
    if lacking := _lacking(held, model):
        remedy = "Use nf4 or null, and vLLM holds the base in bfloat16."
        yield Problem(BASE_PRECISION, lacking, "Set it to null." if base.is_published else remedy)
    elif base.form != "mxfp4":  # whose loader divides whole groups among the ranks by itself
        yield from _shard_problems(generation, model, held)


def trainer_shard_problems(policy: PolicyConfig, model: Model) -> Iterator[Problem]:
    """A policy rank sends its own part of a 4-bit matrix's scales, so that part must be whole groups."""
    if not (held := engine_quantisation(policy.generation, model)) or held.form == "fp8":
        return
    megatron, cut = policy.megatron_cfg, {}
    for weight in (w for w in model.served_outline if held.covers(w) and w.split == COLUMNS):
        name = "tensor_model_parallel_size" if weight.expert is None else "expert_tensor_parallel_size"
        if (columns := weight.shape[COLUMNS]) % (GROUP * (ranks := getattr(megatron, name))):
            cut[name] = f"a matrix of {columns:,} columns over {ranks} ranks"
    for name, matrix in cut.items():
        cause = f"vLLM is sent whole groups of {GROUP} from each policy rank, and {matrix} cuts one."
        yield Problem(f"policy.megatron_cfg.{name}", cause, f"Lower policy.megatron_cfg.{name}.", (BASE_PRECISION,))


def _lacking(held: Quantisation, model: Model) -> str | None:
    has_experts = any(w.expert is not None and held.covers(w) for w in model.served_outline)
    if (held.form == "mxfp4") != has_interleaved_experts(model.served_outline):
        return "vLLM holds gpt-oss in no other quantised form than MXFP4, and no other model in that."
    if held.form == "int4" and held.scale_dtype != "bfloat16":
        return f"The checkpoint's scales are in {held.scale_dtype}, and vLLM would round them to bfloat16."
    if held.form != "mxfp4" and has_experts and (hidden := model.architecture.hidden_size) % _MARLIN_TILE:
        return f"vLLM's {held.form} experts need a hidden size that is a multiple of {_MARLIN_TILE}, not {hidden:,}."
    return None


def _shard_problems(generation: GenerationConfig, model: Model, held: Quantisation) -> Iterator[Problem]:
    """vLLM cannot cut a block or a group between two ranks, or between two matrices that it fuses."""
    vllm, matrices = generation.vllm_cfg, list(filter(held.covers, model.served_outline))
    key = BASE_PRECISION if model.quantisation else _PRECISION
    tensor = vllm.tensor_parallel_size if generation.engine.shards else 1
    divided = [w for w in matrices if w.split is not None and (w.expert is None or vllm.expert_parallel_size == 1)]
    if held.form == "fp8":
        sizes, unit, side = [w.shape[w.split or 0] for w in divided], BLOCK, "rows"
        rule = f"In FP8 a shard must hold whole {BLOCK}x{BLOCK} blocks"
    else:
        sizes, unit, side = [w.shape[COLUMNS] for w in divided if w.split == COLUMNS], GROUP, "columns"
        rule = f"In INT4 a shard must hold whole groups of {GROUP}"
    fused = [w for w, after in pairwise(matrices) if w.parameter == after.parameter and w.shape[0] % BLOCK]
    if fused and held.form == "fp8" and generation.engine.fp8_kernels:
        cause = f"vLLM fuses {fused[0].module} with the next matrix, and in FP8 its {fused[0].shape[0]:,} rows"
        remedy = "Use int4." if model.quantisation else f"Name it in {_VLLM}.quantization_ignored_layer_kws."
        yield Problem(key, f"{cause} would have to be a multiple of {BLOCK}.", remedy)
    elif tensor > 1 and (uneven := [size for size in sizes if size % (tensor * unit)]):
        cause = f"{rule}, and a matrix of {min(uneven):,} {side} over {tensor} ranks does not."
        yield Problem(f"{_VLLM}.tensor_parallel_size", cause, f"Lower {_VLLM}.tensor_parallel_size.", (key,))
