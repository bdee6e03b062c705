"""The weights that a run starts from: a model's safetensors, or seeded random ones."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from nemo_rl.checkpointing.four_bits import from_int4, from_mxfp4
from nemo_rl.checkpointing.fp8 import dequantise
from nemo_rl.models.fp8 import SCALE
from nemo_rl.models.locations import INT4, MXFP4, Location, stored
from nemo_rl.models.model import Model
from nemo_rl.models.table import EMBEDDING, HEAD, Weight

Region = tuple[slice, ...]


@dataclass(frozen=True)
class Base:
    model: Model
    files: dict[str, Path] | None  # None: random weights
    seed: int
    device: torch.device  # where those are drawn; a GPU draws other values than a CPU

    def read(self, weight: Weight, region: Region = ()) -> Tensor:
        if weight.name == HEAD and self.model.lora and self.model.lora.unties:
            weight = replace(weight, name=EMBEDDING)
        if self.files is not None:
            place = stored(weight, self.model.architecture, self.files)
            assert place, "find_tensors has seen every weight"
            return _read_place(self.files, place, region)
        if weight.init != "normal":
            return torch.full(weight.shape, float(weight.init == "ones"), device=self.device)[region]
        return draw(weight.name, weight.shape, self.seed, self.model.architecture.init_std, self.device)[region]


def draw(name: str, shape: tuple[int, ...], seed: int, std: float, device: torch.device) -> Tensor:
    """A function of the seed and the name, so that it is the same at every layout."""
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    generator = torch.Generator(device).manual_seed(int.from_bytes(digest[:7]))
    return torch.empty(shape, device=device).normal_(0, std, generator=generator)


def _read_place(files: dict[str, Path], place: Location, region: Region) -> Tensor:
    if not (place.index or place.encoding):
        return read_weight(files, place.name, region)
    parts = [read_tensor(files[name], name, place.index) for name in place.tensors()]
    if place.encoding:
        return {INT4: from_int4, MXFP4: from_mxfp4}[place.encoding](*parts[:2])[region]
    return (parts[0].T if place.transposed else parts[0])[region].contiguous()


def read_weight(files: dict[str, Path], name: str, region: Region = ()) -> Tensor:
    """One that is stored in FP8 comes as float32."""
    tensor = read_tensor(files[name], name, region)
    if name + SCALE not in files:
        return tensor
    offsets = tuple(axis.start for axis in region) or (0, 0)
    return dequantise(tensor, read_tensor(files[name + SCALE], name + SCALE), offsets)


def read_tensor(file: Path, name: str, region: tuple[int | slice, ...] = ()) -> Tensor:
    """The file is opened each time, since its mapped pages count against the process's memory."""
    with safe_open(file, "pt") as tensors:
        tensor: Tensor = tensors.get_slice(name)[region or slice(None)]
    return tensor
