from typing import Any
from unittest.mock import patch

import torch

from vllm_on_cpu import interprets_triton, kernel_library

# Only the AVX2 kernels are built, whatever this processor could do. vLLM asks as it is imported.
vars(torch.cpu).update({f"_is_{unit}_supported": lambda: False for unit in ("avx512", "avx512_bf16", "amx_tile")})

from vllm.platforms.cpu import CpuPlatform  # noqa: E402


class Avx2Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        torch.ops.load_library(kernel_library())

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return not interprets_triton()

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.parallel_config.worker_cls = "vllm_on_cpu.worker.RefittableWorker"
        # The compiled RoPE misreads the strided query of latent attention.
        disabled = vllm_config.compilation_config.custom_ops
        disabled += {"-rotary_embedding"} - set(disabled)
        caches_prefixes = vllm_config.cache_config.enable_prefix_caching
        with patch("vllm.triton_utils.HAS_TRITON", True):  # demanded on x86, and unused by the standalone runner
            super().check_and_update_config(vllm_config)
        vllm_config.cache_config.enable_prefix_caching = caches_prefixes  # attention.py makes it work with MLA
