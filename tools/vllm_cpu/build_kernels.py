"""Compile the AVX2 kernels in vLLM's source release, so that its CUDA wheel runs on a CPU.

Prints the library's path. The result is cached by vLLM and torch version; a build takes about 6 minutes on 2 cores.
"""

import hashlib
import io
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path

from vllm_on_cpu import kernel_library

LOCK = Path(__file__).parents[2] / "uv.lock"
# Each batch is compiled as one unit, since torch's headers cost more than most of these files do.
BATCHES = [
    ["cpu_attn", "torch_bindings"],
    [
        "sgl-kernels/fla", "cpu_fused_moe", "utils", "spec_decode_utils", "cpu_isa", "mamba_cpu", "sampling_kernels",
        "fp8_quant", "activation", "layernorm", "mla_decode", "pos_encoding", "dynamic_4bit_int_moe_cpu", "block_table",
        "input_batch",
    ],
]  # fmt: skip
DEFINES = ["NDEBUG", "VLLM_CPU_EXTENSION", "VLLM_NUMA_DISABLED", "VLLM_STANDALONE_CPU_MRV2", "TORCH_EXTENSION_NAME=_C"]


def fetch_sources(into: Path) -> Path:
    sdist = next(p["sdist"] for p in tomllib.loads(LOCK.read_text())["package"] if p["name"] == "vllm")
    with urllib.request.urlopen(sdist["url"], timeout=300) as response:
        archive = response.read()
    if f"sha256:{hashlib.sha256(archive).hexdigest()}" != sdist["hash"]:
        sys.exit(f"{sdist['url']} does not have the hash that uv.lock records")
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(into, [member for member in tar if "/csrc/" in member.name], filter="data")
    return next(into.glob("vllm-*/csrc"))


def drop_onednn(bindings: Path) -> None:
    """oneDNN is a separate download. Without its bindings vLLM uses torch's own matrix product."""
    before, guard, after = bindings.read_text().partition(
        "// Quantization\n#if defined(__AVX512F__) || defined(__AVX2__) ||"
    )
    if not guard:
        sys.exit(f"{bindings.name} has changed: update this script for the new vLLM")
    bindings.write_text(f"{before}\n#if {after}")


def build(library: Path, scratch: Path) -> None:
    csrc = fetch_sources(scratch)
    drop_onednn(csrc / "cpu/torch_bindings.cpp")
    subprocess.run([sys.executable, csrc / "cpu/generate_cpu_attn_dispatch.py"], check=True, stdout=sys.stderr)
    torch = Path(str(distribution("torch").locate_file("torch")))
    includes = [csrc, torch / "include", torch / "include/torch/csrc/api/include", sysconfig.get_path("include")]
    compiler = ["g++", "-std=c++20", "-O2", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"]
    compiler += [f"-D{name}" for name in DEFINES] + [f"-I{folder}" for folder in includes]

    def compile_batch(names: list[str]) -> Path:
        unit = scratch / f"{Path(names[0]).name}.cpp"
        unit.write_text("".join(f'#include "cpu/{name}.cpp"\n' for name in names))
        subprocess.run([*compiler, "-c", unit, "-o", unit.with_suffix(".o")], check=True)
        return unit.with_suffix(".o")

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_batch, BATCHES))
    linked = scratch / library.name
    libraries = [f"-L{torch / 'lib'}", "-ltorch", "-ltorch_cpu", "-lc10"]
    subprocess.run(["g++", "-shared", "-fopenmp", "-s", *objects, *libraries, "-o", linked], check=True)
    linked.rename(library)


if __name__ == "__main__":
    path = kernel_library()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            build(path, Path(folder))
    print(path)
