"""The weights that a run starts from: a model's safetensors, an earlier run's checkpoint, or seeded random ones."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from nemo_rl.checkpointing.four_bits import from_int4, from_mxfp4, to_int4, to_mxfp4, to_nf4
from nemo_rl.checkpointing.fp8 import quantise
from nemo_rl.checkpointing.regions import Region, from_fp8, quantised_region
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.kernels.quantised import QuantisedMatrix
from nemo_rl.models.fp8 import BLOCK, SCALE
from nemo_rl.models.locations import GROUP, INT4, Location, stored
from nemo_rl.models.lora import is_factor
from nemo_rl.models.model import Model
from nemo_rl.models.quantised import Form
from nemo_rl.models.saved import INDEX, AdapterFiles
from nemo_rl.models.table import EMBEDDING, HEAD, SCORE_HEAD, Weight

__all__ = ["BaseWeights", "Region", "adapters_base", "random_tensor", "read_tensor"]


@dataclass(frozen=True)
class BaseWeights:
    """Reads the starting weights one tensor at a time, or only a rank's region of one."""

    model: Model
    files: dict[str, Path] | None  # None: random weights
    seed: int
    device: torch.device  # where random weights are made, which differ between a GPU and a CPU

    def read(self, weight: Weight, region: Region = ()) -> Tensor:
        """The values that a run computes with. A quantised matrix is dequantised to float32."""
        held = self.held(weight, region)
        return held if isinstance(held, Tensor) else held.dequantised(torch.float32)

    def held(self, weight: Weight, region: Region = ()) -> Tensor | QuantisedMatrix:
        """The weight in the form that `peft.base_precision` gives it."""
        if not (form := self.model.form_of(weight)):
            return self._values(weight, region)
        return quantised_region(partial(self._in_form, form, weight), weight.shape, region)

    def _in_form(self, form: Form, weight: Weight, blocks: Region) -> QuantisedMatrix:
        if matrix := self._already_quantised(weight, blocks):
            assert matrix.form == form, "read_quantisation refuses another form"
            return matrix
        values = self._values(weight, blocks).to(self.device)
        if form == "fp8":  # vLLM's kernels round any scale that is no power of two
            return from_fp8(*quantise(values, powers_of_two=True))
        return {"int4": to_int4, "mxfp4": to_mxfp4, "nf4": to_nf4}[form](values)

    def _already_quantised(self, weight: Weight, blocks: Region) -> QuantisedMatrix | None:
        """The matrix as a checkpoint stores it, or as the run that trained the adapter held it."""
        if isinstance(self.files, AdapterFiles):
            base = adapters_base(self.files, self.model)
            form = base.model.form_of(weight)
            return base._in_form(form, weight, blocks) if form else base._already_quantised(weight, blocks)
        if self.files and (location := stored(weight, self.model.architecture, self.files)):
            return _read_quantised(self.files, location, blocks) if _is_quantised(self.files, location) else None
        return None

    def _values(self, weight: Weight, region: Region) -> Tensor:
        if weight.name == HEAD and self.model.lora and self.model.lora.unties:
            weight = replace(weight, name=EMBEDDING)
        if isinstance(self.files, AdapterFiles) and weight.name != SCORE_HEAD and not is_factor(weight.name):
            return self._through_adapter(self.files, weight, region)
        if self.files and (file := self.files.get(weight.name)) and file.name == INDEX:
            return _read_saved(file, weight.name, region)
        if self.files is not None:
            location = stored(weight, self.model.architecture, self.files)
            assert location, "find_tensors has seen every weight"
            return _read_location(self.files, location, weight.shape, region)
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
    as_trained = replace(model, lora=saved.lora, quantisation=files.quantisation)
    return BaseWeights(as_trained, files.base, saved.seed, torch.device("cuda" if on_gpu else "cpu"))


def _read_saved(index: Path, name: str, region: Region = ()) -> Tensor:
    return StoredTensors(index.parent, [name]).read(name, region)


def random_tensor(name: str, shape: tuple[int, ...], seed: int, std: float, device: torch.device) -> Tensor:
    """Normal random values that depend only on the seed and the name, and so are the same at every layout."""
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    generator = torch.Generator(device).manual_seed(int.from_bytes(digest[:7]))
    return torch.empty(shape, device=device).normal_(0, std, generator=generator)


def _read_location(files: dict[str, Path], location: Location, shape: tuple[int, ...], region: Region) -> Tensor:
    if _is_quantised(files, location):
        return quantised_region(partial(_read_quantised, files, location), shape, region).dequantised(torch.float32)
    if not location.index:
        return read_tensor(files[location.name], location.name, region)
    tensor = read_tensor(files[location.name], location.name, location.index)
    return (tensor.T if location.transposed else tensor)[region].contiguous()


def _is_quantised(files: dict[str, Path], location: Location) -> bool:
    return bool(location.encoding) or location.name + SCALE in files


def _read_quantised(files: dict[str, Path], location: Location, blocks: Region) -> QuantisedMatrix:
    def read(name: str, rows_in_one: int, columns_in_one: int) -> Tensor:
        steps = zip(blocks, (rows_in_one, columns_in_one), strict=True)
        region = (slice(axis.start // step, -(-axis.stop // step)) for axis, step in steps)
        return read_tensor(files[name], name, (*location.index, *region))

    if not location.encoding:
        return from_fp8(read(location.name, 1, 1), read(location.name + SCALE, BLOCK, BLOCK))
    values, scales, *_ = location.tensors()
    if location.encoding == INT4:
        return from_int4(read(values, 1, 8), read(scales, 1, GROUP))
    return from_mxfp4(read(values, 1, GROUP), read(scales, 1, GROUP))


def read_tensor(file: Path, name: str, region: tuple[int | slice, ...] = ()) -> Tensor:
    """The file is opened each time, since its mapped pages count against the process's memory."""
    with safe_open(file, "pt") as tensors:
        tensor: Tensor = tensors.get_slice(name)[region or slice(None)]
    return tensor
