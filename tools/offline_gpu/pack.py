"""Packs what a Hopper machine with no network lacks, for `tools/offline_gpu/run`.

    uv run tools/offline_gpu/pack.py FOLDER --installed THEIRS.txt [--also PACKAGE ...]

THEIRS.txt is the output of `pip freeze` there, where Python 3.12 and torch must be installed. The folder gets
`packages-NN`, and `models-NN` with SmolLM2, in parts of 50 MiB.
"""

import argparse
import importlib.metadata
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import snapshot_download
from packaging.utils import canonicalize_name

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALWAYS = """
accelerate aiohttp anyio click filelock fsspec huggingface-hub packaging peft prometheus-client protobuf transformers
typer typing-extensions
"""  # the locked packages need these at their locked versions
NEVER = """
arckit ast-serialize bfi cuda-tile fastmcp fastmcp-slim fastsafetensors flashinfer-python fonttools gradio grimp
import-linter instanttensor kernels kiwisolver librt matplotlib megatron-bridge mypy nccl-extensions nccl4py nemo-rl
nemo-rl-vllm-cpu nvidia-cuda-cccl nvidia-cuda-crt nvidia-cuda-nvcc nvidia-cudnn-frontend nvidia-cutlass-dsl-libs-cu12
nvidia-nvvm openenv playwright pyfiglet pynvvideocodec reasoning-gym ruff tilelang tokenspeed-mla tokenspeed-triton
torch-c-dlpack-ext torchcodec wandb z3-solver
"""  # large, and no GPU test loads them
UNUSED_FILES = re.compile(
    r"\.\./|.*\.pyc$|vllm/(vllm-rs|third_party/fmha_sm100/)|ray/(jars|rllib|serve|train|tune|llm|dashboard/client)/"
    r"|mistral_common/data/|pycountry/locales/"
)
FATBIN, PTX, HOPPER = struct.pack("<IHH", 0xBA55ED50, 1, 16), 1, 90


def copy_packages(installed: set[str], also: set[str], folder: Path) -> None:
    left_out = ((installed - set(ALWAYS.split())) | set(NEVER.split())) - also
    for package in importlib.metadata.distributions():
        files = () if canonicalize_name(package.name) in left_out else package.files or ()
        for file in (own for own in files if not UNUSED_FILES.match(str(own))):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file.locate(), folder / file)
    for library in folder.glob("vllm/**/*.so"):
        subprocess.run(["strip", "--strip-unneeded", library], check=True)
        code = bytearray(library.read_bytes())
        for start, size in list(code_for_other_gpus(code)):
            code[start : start + size] = bytes(size)  # which compresses to nothing
        library.write_bytes(code)


def code_for_other_gpus(library: bytearray) -> Iterator[tuple[int, int]]:
    """The start and size of each entry in its fat binaries that Hopper cannot load. Older PTX, it can."""
    place = 0
    while (found := library.find(FATBIN, place)) >= 0:
        place = found + 16
        end = place + struct.unpack_from("<Q", library, found + 8)[0]
        while place < end <= len(library):
            kind, header, size, architecture = struct.unpack_from("<H2xIQ12xI", library, place)
            if architecture != HOPPER and not (kind == PTX and architecture < HOPPER):
                yield place + header, size
            place += header + size


def copy_model(folder: Path) -> None:
    """As the Hub's cache, so that recipes find it by name."""
    snapshot = Path(snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"]))
    shutil.copytree(snapshot.parents[1], folder / snapshot.parents[1].name, ignore=shutil.ignore_patterns("blobs"))


def write_parts(folder: Path, prefix: Path) -> None:
    script = 'tar -C "$0" -c . | xz -3 -T0 | split -d -b 50M - "$1-"'
    subprocess.run(["bash", "-o", "pipefail", "-c", script, folder, prefix], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--installed", type=argparse.FileType(encoding="utf-8-sig"), required=True)
    parser.add_argument("--also", nargs="+", default=[], choices=NEVER.split(), metavar="PACKAGE")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True)
    names = set(map(canonicalize_name, re.findall(r"(?m)^\w[\w.-]*", arguments.installed.read())))
    with tempfile.TemporaryDirectory() as packages, tempfile.TemporaryDirectory() as models:
        copy_packages(names, set(arguments.also), Path(packages))
        copy_model(Path(models))
        write_parts(Path(packages), arguments.folder / "packages")
        write_parts(Path(models), arguments.folder / "models")
