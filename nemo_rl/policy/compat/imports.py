"""Imports megatron-core: only the version that the patches fit, and without optional packages that load slowly."""

import importlib
import logging
import warnings
from importlib.metadata import version

from nemo_rl.distributed.imports import hiding, importing
from nemo_rl.errors import UserError

MEGATRON_VERSION = "0.19.0"
_UNUSED = ("fla", "flashinfer", "wandb", "transformer_engine", "apex")  # the last two would also change the optimizer


def import_megatron() -> None:
    """A worker calls this before any module that imports Megatron."""
    if (found := version("megatron-core")).split("+")[0] != MEGATRON_VERSION:
        raise UserError(f"megatron-core is {found}, and nemo_rl needs {MEGATRON_VERSION}.\n  Run `uv sync`.")
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # torch warns that a CPU rank has no CUDA
    with importing(), hiding(_UNUSED), warnings.catch_warnings(action="ignore"):
        for name in ("models.gpt", "optimizer", "dist_checkpointing"):
            importlib.import_module(f"megatron.core.{name}")
    logging.getLogger("megatron").setLevel(logging.ERROR)
