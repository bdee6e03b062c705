"""Checkpoints as their makers store them: beside a vision tower, with stacked experts, or in four bits."""

import json
import re

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nemo_rl.checkpointing.base import BaseWeights
from nemo_rl.errors import UserError
from nemo_rl.models.model import read_model
from nemo_rl.models.stored import find_tensors
from tests.support.models import load_reference, read_tensors
from tests.support.quantised import INT4, write
from tests.support.recipes import on_checkpoint, tiny


def loaded(folder):
    """Each weight whole, and the second half that a tensor rank would read."""
    model = read_model(tiny(*on_checkpoint(folder)).policy)
    base, tensors = BaseWeights(model, find_tensors(str(folder), model), 0, torch.device("cpu")), {}
    for weight in model.weights:
        half = tuple(slice(size // 2 * (axis == weight.split), size) for axis, size in enumerate(weight.shape))
        tensors[weight.name] = base.read(weight)
        assert torch.equal(base.read(weight, half), tensors[weight.name][half])
    return tensors


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_qwen35_with_a_vision_tower_and_stacked_experts(checkpoints, tmp_path):
    plain = checkpoints["qwen3.5-moe"]
    tensors = {
        re.sub(r"^model\.", "model.language_model.", k): v for k, v in load_reference(plain).state_dict().items()
    }
    tensors |= {"model.visual.merger.norm.weight": torch.ones(3), "mtp.fc.weight": torch.ones(3, 3)}
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    write(tmp_path, {"model_type": "qwen3_5_moe", "text_config": config_of(plain)}, tensors)
    torch.testing.assert_close(loaded(tmp_path), loaded(plain), rtol=0, atol=0)
    shorter = "+policy.hf_config_overrides={text_config:{num_hidden_layers:2}}"
    assert read_model(tiny(*on_checkpoint(tmp_path), shorter).policy).architecture.num_layers == 2


def test_kimi_k25_in_int4(checkpoints, tmp_path):
    torch.manual_seed(0)
    plain, tensors = read_tensors(checkpoints["moonlight"]), {"vision_tower.a.weight": torch.ones(3)}
    for name, tensor in plain.items():
        parts = {"": tensor}
        if ".experts." in name:
            values, scales = (
                torch.randint(-8, 8, tensor.shape),
                torch.rand(len(tensor), tensor.shape[1] // 32).bfloat16(),
            )
            plain[name] = values * scales.float().repeat_interleave(32, 1)
            parts = {
                "_packed": pack_to_int32(values.to(torch.int8), 4),
                "_scale": scales,
                "_shape": torch.tensor(tensor.shape).int(),
            }
        tensors |= {f"language_model.{name}{ending}": part for ending, part in parts.items()}
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"a": {"weights": INT4}},
    }
    text = config_of(checkpoints["moonlight"]) | {"model_type": "kimi_k2", "quantization_config": quantization}
    write(tmp_path, {"model_type": "kimi_k25", "text_config": text}, tensors)
    torch.testing.assert_close(loaded(tmp_path), plain, rtol=0, atol=0)

    del tensors["language_model.model.layers.1.mlp.experts.3.up_proj.weight_scale"]
    with pytest.raises(UserError, match=r"lacks .*3.up_proj.weight_scale"):
        loaded(write(tmp_path, config_of(tmp_path), tensors))
    quantization["config_groups"] = {"a": {"weights": INT4 | {"symmetric": False}}}
    with pytest.raises(UserError, match="symmetric INT4"):
        loaded(write(tmp_path, text, tensors))


def test_gpt_oss_in_mxfp4(checkpoints, tmp_path):
    torch.manual_seed(0)
    plain, config = read_tensors(checkpoints["gpt-oss"]), config_of(checkpoints["gpt-oss"])
    packed = {name: tensor for name, tensor in plain.items() if tensor.dim() < 3}
    for name in plain.keys() - packed.keys():
        experts, inputs, outputs = plain[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(115, 130, blocks.shape[:3], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    ours = loaded(write(tmp_path / "packed", config | {"quantization_config": {"quant_method": "mxfp4"}}, packed))
    torch.testing.assert_close(ours, loaded(write(tmp_path / "plain", config, plain)), rtol=0, atol=0)
