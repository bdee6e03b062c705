import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from nemo_rl.checkpointing.base import _read_location
from nemo_rl.checkpointing.export import export
from nemo_rl.checkpointing.fp8 import dequantise, quantise
from nemo_rl.errors import UserError
from nemo_rl.models.fp8 import SCALE, can_be_fp8
from nemo_rl.models.locations import Location
from nemo_rl.models.model import read_model
from nemo_rl.models.stored import find_tensors
from tests.support.models import load_reference, random_samples, read_tensors, reference_logprobs
from tests.support.ranks import on_ranks
from tests.support.recipes import megatron, on_checkpoint, tiny
from tests.support.saving import go_on, store_at
from tests.support.training import SAMPLING, Outcome, two_updates


def random_matrix(seed):
    """Of any shape, with blocks of very different sizes, and one of zeros."""
    rng = np.random.default_rng(seed)
    rows, columns = rng.choice([1, 64, 128, 200, 576], 2)
    matrix = torch.tensor(rng.normal(size=(rows, columns)) * 10.0 ** rng.integers(-5, 2, (rows, 1)))
    matrix[128:256, :128] = 0
    return matrix.to([torch.bfloat16, torch.float32][seed % 2])


@pytest.mark.vllm
@pytest.mark.parametrize("powers_of_two", [False, True])
def test_values_and_scales_are_those_of_vllms_reference(powers_of_two):
    from vllm.utils.deep_gemm import per_block_cast_to_fp8

    reference = getattr(per_block_cast_to_fp8, "__wrapped__", per_block_cast_to_fp8)  # without torch.compile
    for matrix in map(random_matrix, range(40)):
        (values, scales), theirs = quantise(matrix, powers_of_two), reference(matrix, [128, 128], powers_of_two)
        assert torch.equal(values.view(torch.uint8), theirs[0].view(torch.uint8)) and torch.equal(scales, theirs[1])


@pytest.mark.parametrize("seed", range(10))
def test_any_part_reads_as_that_part_of_the_whole_within_e4m3s_precision(tmp_path, seed):
    matrix, rng = random_matrix(seed), np.random.default_rng(seed)
    values, scales = quantise(matrix)
    restored = dequantise(values, scales)
    step = dequantise(torch.ones_like(matrix).to(values.dtype), scales) * 2**-10  # half of the smallest
    assert ((restored - matrix).abs() <= matrix.float().abs() / 16 * 1.001 + step).all()
    files = {"w": tmp_path / "values", "w" + SCALE: tmp_path / "scales"}
    for (name, file), tensor in zip(files.items(), (values, scales), strict=True):
        save_file({name: tensor}, file)
    region = tuple(slice(int(rng.integers(size)), size) for size in matrix.shape)
    assert torch.equal(_read_location(files, Location("w", matrix.shape), matrix.shape, region), restored[region])


def test_the_matrices_in_fp8_are_those_of_the_published_checkpoint(shared_data):
    file = shared_data / "model_configs" / "zai-org--GLM-5.2-FP8.json"
    model = read_model(tiny(f"policy.model_name={file}").policy)
    kept = json.loads(file.read_text())["quantization_config"]["modules_to_not_convert"]
    kept = {name.replace("indexers_proj", "indexer.weights_proj") for name in kept}
    matrices = [w for w in model.weights_with_mtp(1) if len(w.shape) == 2 and not w.expert]
    assert [w.name for w in matrices if can_be_fp8(w) == (w.module in kept)] == []
    assert "quantization_config" not in model.hf_config


@pytest.fixture(scope="module")
def exported(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    on_ranks(1, {0: (go_on, on_checkpoint(checkpoints["vllm-fp8"]), folder / "saved")})
    export(store_at(folder / "saved").newest_first()[0], folder / "model", file_bytes=300_000, fp8=True)
    return folder / "model"


@pytest.mark.slow
def test_an_fp8_export_loads_into_the_trainer_and_means_the_same_there(exported, checkpoints, tmp_path):
    tensors = read_tensors(exported)
    assert tensors["model.layers.1.mlp.experts.7.up_proj.weight"].dtype == torch.float8_e4m3fn
    for name in [name.removesuffix(SCALE) for name in tensors if name.endswith(SCALE)]:
        rows, columns = tensors[name].shape
        scales = torch.kron(tensors.pop(name + SCALE), torch.ones(128, 128))
        tensors[name] = tensors[name].float() * scales[:rows, :columns]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    shutil.copy(checkpoints["vllm-fp8"] / "config.json", tmp_path)

    ranks = on_ranks(2, {0: (two_updates, [*on_checkpoint(exported), *megatron(tp=2, ep=2)])})[0]
    ours, model = Outcome.of([rank[1] for rank in ranks]), load_reference(tmp_path)
    for index, sample in enumerate(random_samples(1)):
        expected = reference_logprobs(model, sample, SAMPLING.temperature).detach()
        np.testing.assert_allclose(ours.logprobs[index], expected, atol=1e-4)


def test_a_matrix_without_its_scales_is_refused(exported, tmp_path):
    tensors = read_tensors(exported)
    del tensors["model.layers.0.self_attn.o_proj.weight" + SCALE]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks model.layers.0.self_attn.o_proj.weight_scale_inv"):
        find_tensors(str(tmp_path), read_model(tiny(*on_checkpoint(exported)).policy))
