"""The weights that a run starts from: a model's safetensors, an earlier run's checkpoint, or seeded random ones."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from nemo_rl.checkpointing.four_bits import from_int4, from_mxfp4
from nemo_rl.checkpointing.fp8 import dequantise
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.models.fp8 import SCALE
from nemo_rl.models.locations import INT4, MXFP4, Location, stored
from nemo_rl.models.lora import is_factor
from nemo_rl.models.model import Model
from nemo_rl.models.saved import INDEX, AdapterFiles
from nemo_rl.models.table import EMBEDDING, HEAD, SCORE_HEAD, Weight

Region = tuple[slice, ...]


@dataclass(frozen=True)
class BaseWeights:
    """Reads the starting weights one tensor at a time, or only a rank's region of one."""

    model: Model
    files: dict[str, Path] | None  # None: random weights
    seed: int
    device: torch.device  # where random weights are made; a GPU gives other values than a CPU

    def read(self, weight: Weight, region: Region = ()) -> Tensor:
        if weight.name == HEAD and self.model.lora and self.model.lora.unties:
            weight = replace(weight, name=EMBEDDING)
        if isinstance(self.files, AdapterFiles) and weight.name != SCORE_HEAD and not is_factor(weight.name):
            return self._through_adapter(self.files, weight, region)
        if self.files and (file := self.files.get(weight.name)) and file.name == INDEX:
            return _read_saved(file, weight.name, region)
        if self.files is not None:
            location = stored(weight, self.model.architecture, self.files)
            assert location, "find_tensors has seen every weight"
            return _read_location(self.files, location, region)
        if weight.init != "normal":
            return torch.full(weight.shape, float(weight.init == "ones"), device=self.device)[region]
        return random_tensor(weight.name, weight.shape, self.seed, self.model.architecture.init_std, self.device)[
            region
        ]

    def _through_adapter(self, files: AdapterFiles, weight: Weight, region: Region) -> Tensor:
        """A merge has the values of `export --merged`, whatever the region."""
        lora, dtype = files.saved.lora, getattr(torch, files.saved.settings["policy.precision"])
        base = adapters_base(files, self.model).read(weight, region).to(torch.float32 if weight.float32 else dtype)
        if not (lora and files.is_merged and lora.adapts(weight)):
            return base
        a, b = (_read_saved(files.saved.index, factor.name).to(base.device) for factor in lora.factors_of(weight))
        return ((b * lora.scale @ a)[region] + base).to(dtype)


def adapters_base(files: AdapterFiles, model: Model) -> BaseWeights:
    """The weights that an earlier run's adapter was trained on."""
    saved = files.saved
    on_gpu = files.base is None and saved.settings.get("cluster.gpus_per_node") and torch.cuda.is_available()
    return BaseWeights(
        replace(model, lora=saved.lora), files.base, saved.seed, torch.device("cuda" if on_gpu else "cpu")
    )


def _read_saved(index: Path, name: str, region: Region = ()) -> Tensor:
    return StoredTensors(index.parent, [name]).read(name, region)


def random_tensor(name: str, shape: tuple[int, ...], seed: int, std: float, device: torch.device) -> Tensor:
    """Normal random values that depend only on the seed and the name, and so are the same at every layout."""
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    generator = torch.Generator(device).manual_seed(int.from_bytes(digest[:7]))
    return torch.empty(shape, device=device).normal_(0, std, generator=generator)


def _read_location(files: dict[str, Path], location: Location, region: Region) -> Tensor:
    if not (location.index or location.encoding):
        return read_weight(files, location.name, region)
    parts = [read_tensor(files[name], name, location.index) for name in location.tensors()]
    if location.encoding:
        return {INT4: from_int4, MXFP4: from_mxfp4}[location.encoding](*parts[:2])[region]
    return (parts[0].T if location.transposed else parts[0])[region].contiguous()


def read_weight(files: dict[str, Path], name: str, region: Region = ()) -> Tensor:
    """A weight that is stored in FP8 is dequantised to float32."""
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
