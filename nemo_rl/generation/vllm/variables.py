"""The settings that vLLM takes only from its environment. The driver imports this, and never vLLM."""

import math

from nemo_rl.generation.engine import EngineSpec
from nemo_rl.planning.exact import EXACT_VARIABLES

_TIME_LIMITS = ("VLLM_ENGINE_READY_TIMEOUT_S", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS")


def vllm_variables(spec: EngineSpec) -> dict[str, str]:
    variables = dict.fromkeys(_TIME_LIMITS, str(math.ceil(spec.cluster.timeout_s)))
    if spec.loading.lora:  # a direct reload refuses a part of the model, and merged targets are one
        variables["VLLM_RELOAD_MODE"] = "layerwise"
    if spec.cluster.ranks_per_gpu > 1:
        variables["VLLM_ALLREDUCE_USE_SYMM_MEM"] = "0"
    if (held := spec.loading.quantisation) and held.form == "fp8" and held.is_published:
        variables["VLLM_USE_DEEP_GEMM_E8M0"] = "0"  # or DeepGEMM rounds the base again, to scales in powers of two
    if spec.config.exact:
        variables |= EXACT_VARIABLES
    return variables | (spec.config.vllm_cfg.env_vars or {})
