"""A miniature's weights as a checkpoint in FP8, INT4 or MXFP4, where the real base is published so."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nemo_rl.checking.rehearsal.changes import Miniature
from nemo_rl.checkpointing.base import random_tensor
from nemo_rl.checkpointing.four_bits import to_int4, to_mxfp4
from nemo_rl.checkpointing.fp8 import quantise
from nemo_rl.checkpointing.output import Tensors, write_safetensors
from nemo_rl.models.fp8 import SCALE
from nemo_rl.models.locations import INT4, MXFP4, Location, exported
from nemo_rl.models.lora import kind_of
from nemo_rl.models.model import Model, read_model
from nemo_rl.models.quantised import Quantisation
from nemo_rl.models.table import Role
from nemo_rl.models.targets import PEFT


def publish(miniature: Miniature, real: Quantisation, folder: Path) -> None:
    """Writes random weights beside the config.json in `folder`, with the same kinds of matrix quantised."""
    model = read_model(miniature.real.changed(miniature.changes | {f"{PEFT}.enabled": False}).policy)
    kinds = set(map(kind_of, real.modules))
    held = replace(real, modules=frozenset(w.module for w in model.table if kind_of(w.module) in kinds))
    write_safetensors(folder, _tensors(model, held), file_bytes=1 << 30)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = held.hf_config(model.table)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    miniature.changes["policy.random_init"] = False


def _tensors(model: Model, held: Quantisation) -> Tensors:
    weights = (w for w in model.table if w.role is not Role.CARRIED)
    located = {location.name: (w, location) for w in weights for location in [exported(w, model.architecture)]}
    for weight, location in located.values():  # experts that are stored as one stack come once
        values = torch.full(location.shape, float(weight.init == "ones"))
        if weight.init == "normal":
            values = random_tensor(location.name, location.shape, 0, model.architecture.init_std, values.device)
        if held.covers(weight):
            yield from _quantised(values, location, held)
        else:
            yield location.name, values if weight.float32 else values.bfloat16()


def _quantised(values: Tensor, location: Location, held: Quantisation) -> Tensors:
    if held.form == "fp8":
        return zip((location.name, location.name + SCALE), quantise(values), strict=True)
    if held.form == "int4":
        matrix, encoding = to_int4(values), INT4
        scales = matrix.scales.to(getattr(torch, held.scale_dtype))
        parts = [matrix.values.view(torch.int32), scales, torch.tensor(values.shape)]
    else:
        matrix, encoding = to_mxfp4(values.mT.flatten(0, 1)), MXFP4
        parts = [matrix.values, (matrix.scales.float().log2().round() + 127).to(torch.uint8)]
    shapes = replace(location, encoding=encoding).tensors()
    return ((name, part.reshape(shape)) for (name, shape), part in zip(shapes.items(), parts, strict=True))
