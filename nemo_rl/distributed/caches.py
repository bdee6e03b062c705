"""Compile caches. In a home folder on NFS, every rank of a cluster would write the same files at once."""

import os
import stat
from pathlib import Path

from nemo_rl.errors import RunError

_PARENT = Path("/tmp")  # not TMPDIR, which may be shared, or emptied after each job
_FOLDERS = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "VLLM_CACHE_ROOT": "vllm",
    "DG_JIT_CACHE_DIR": "vllm/deep_gemm",  # where vLLM would put it, and FP8 training uses it too
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "TILELANG_CACHE_DIR": "tilelang",
    "CUDA_CACHE_PATH": "cuda",
}


def keep_compile_caches_on_this_node() -> None:
    """Call this before those libraries are imported. A variable that is set already stands."""
    folder = node_cache()
    for variable, name in _FOLDERS.items():
        os.environ.setdefault(variable, str(folder / name))


def node_cache() -> Path:
    """This user's cache folder on this node. Its contents are executed, so nobody else may be able to write there."""
    folder = _PARENT / f"nemo-rl-cache-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise RunError(f"{folder} is for compiled kernels, and is not a folder that only you can write. Remove it.")
    return folder
