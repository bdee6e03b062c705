"""Checkpoints as their makers quantise them, each with the plain checkpoint of its dequantised values.

Nothing here uses our quantisers: the values come from compressed-tensors, from transformers, or from float64.
"""

import json
import re

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nemo_rl.kernels.quantised import LEVELS
from tests.support.models import read_tensors

INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
CONFIGS = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"a": {"weights": INT4}},
    },
    "mxfp4": {"quant_method": "mxfp4"},
}


def in_fp8(matrix, powers_of_two=False):
    """Returns the stored tensors, by the endings of their names, and the values that they stand for."""
    peaks = torch.tensor([[block.abs().max() for block in band.split(128, 1)] for band in matrix.double().split(128)])
    scales = ((peaks / 448).log2().ceil().exp2() if powers_of_two else peaks / 448).float()
    spread = torch.kron(scales, torch.ones(128, 128))[: matrix.shape[0], : matrix.shape[1]]
    values = (matrix / spread).to(torch.float8_e4m3fn)
    return {"": values, "_scale_inv": scales}, values.float() * spread


def in_int4(matrix):
    groups, settings = matrix.float().unflatten(1, (-1, 32)), QuantizationArgs(**INT4)
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), settings)
    scales = scales.bfloat16()
    values = quantize(matrix.float(), scales.float(), zeros, settings, torch.int8)
    stored = {"_packed": pack_to_int32(values, 4), "_scale": scales, "_shape": torch.tensor(matrix.shape).int()}
    return stored, values * scales.float().repeat_interleave(32, 1)


def in_nf4(matrix):
    """The nearest level, by brute force."""
    levels, values = torch.tensor(LEVELS["nf4"]), []
    for block in matrix.float().flatten().split(64):
        peak = block.abs().max()
        values.append(levels[(block.double()[:, None] / peak - levels).abs().argmin(1)] * peak)
    return None, torch.cat(values).view(matrix.shape)


def in_mxfp4(stack):
    """Random values of about the size of gpt-oss's experts, which are stacked and transposed."""
    experts, inputs, outputs = stack.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(-3, 0, blocks.shape[:3]).add(127 + stack.std().log2().round()).byte()
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def projections(left_out, multiple=1):
    def is_quantised(name, tensor):
        is_projection = re.search(r"layers\..*(proj|wq_b|wk)", name) and tensor.dim() == 2
        return is_projection and not re.search(left_out, name) and tensor.shape[1] % multiple == 0

    return is_quantised


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True, parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def quantised_copies(plain, folder, form, is_published, is_quantised):
    """Returns the checkpoint to train on, and the dequantised one. `is_quantised` takes a tensor's name and values."""
    torch.manual_seed(0)
    config, stored, values = json.loads((plain / "config.json").read_text()), {}, {}
    quantisers = {"fp8": lambda m: in_fp8(m, not is_published), "int4": in_int4, "nf4": in_nf4, "mxfp4": in_mxfp4}
    for name, tensor in read_tensors(plain).items():
        parts, values[name] = quantisers[form](tensor) if is_quantised(name, tensor) else ({"": tensor}, tensor)
        stored |= {name + ending: part for ending, part in (parts or {}).items()}
    if is_published:
        plain = write(folder / "published", config | {"quantization_config": CONFIGS[form]}, stored)
    return plain, write(folder / "dequantised", config, values)
