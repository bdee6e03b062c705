"""A whole sparse layer with its kernels, against the same layer with their references."""

import json

import pytest
import torch
from megatron.core.transformer.experimental_attention_variant import dsa, dsa_cudnn_kernels, dsa_tilelang_kernels

from nemo_rl.config import load_config
from nemo_rl.config.paths import locate
from nemo_rl.errors import UserError
from nemo_rl.kernels import backend, megatron_attention
from nemo_rl.kernels.key_mask import KeyMask
from nemo_rl.models.hf_config import HfConfig
from nemo_rl.models.model import describe
from nemo_rl.policy.layers import latent_attention
from nemo_rl.policy.layers.decoder import DecoderLayer, LayerBuilder
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.tokens import TokenBatch
from tests.support.recipes import megatron
from tests.unit.kernels.cases import error, generator, gpu, interpreted, packed_batch

pytestmark = pytest.mark.slow

TINY = {
    "hidden_size": 64, "q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 24,
    "v_head_dim": 16, "num_attention_heads": 4, "moe_intermediate_size": 32, "num_experts_per_tok": 2, "index_topk": 8,
    "index_head_dim": 16, "index_n_heads": 16,
}  # fmt: skip


def layer_pass(device, dtype, kernel="triton", sizes=TINY):
    """A function that gives the selection, and the output with every gradient."""
    stored = json.loads(locate("examples/models/glm5.2-mini/config.json").read_text())
    model = describe(HfConfig(stored, sizes), "transformers", {}).architecture
    config = load_config("grpo-glm5.2-mini-1n1g-megatron", megatron(sparse_attention_kernel=kernel))
    config = config.policy.megatron_cfg  # which recomputes
    longest = model.indexer.top_k + 6
    builder, batch = (
        LayerBuilder(model, config, Mesh(), dtype, torch.device(device)),
        packed_batch(generator(0), longest),
    )
    layer = builder.build(DecoderLayer, builder, 1)
    for parameter in layer.parameters():
        parameter.data.normal_(1 if parameter.dim() == 1 else 0, 0.2)
    x, upstream = torch.randn(2, len(batch.tokens), 64, device=device, dtype=dtype)
    leaves = [own for name, own in layer.named_parameters() if "indexer" not in name and "bias" not in name]
    leaves.append(x.requires_grad_())

    def run():
        tokens = TokenBatch(batch, model.rope, Mesh(), builder.device)
        out = layer.transform(x, tokens)
        return tokens.selections[1], [out.detach(), *torch.autograd.grad(out, leaves, upstream)]

    return run


@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=gpu)])
def test_kernels_change_no_output_and_no_gradient(device, gathers, monkeypatch):
    run = layer_pass(device, torch.float32)
    monkeypatch.setattr(latent_attention, "gathers", lambda *_: gathers)
    monkeypatch.setattr(backend, "is_fused", lambda *_: False)
    _, expected = run()
    monkeypatch.setattr(backend, "is_fused", lambda *_: True)
    selection, actual = run()
    assert isinstance(selection, KeyMask) != gathers
    assert max(map(error, actual, expected)) < 1e-4


@gpu
@pytest.mark.parametrize("gathers", [False, True])
def test_a_layer_never_waits_for_the_device_and_repeats_bit_for_bit(gathers, monkeypatch):
    monkeypatch.setattr(latent_attention, "gathers", lambda *_: gathers)
    run = layer_pass("cuda", torch.bfloat16)
    _, first = run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, second = run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))


def test_a_gpu_runs_the_references_that_are_named(monkeypatch):
    monkeypatch.setattr(backend, "references", {"attention"})
    assert not backend.is_fused("attention", torch.device("cuda"))
    assert backend.is_fused("indexer", torch.device("cuda")) and not backend.is_fused("indexer", torch.device("cpu"))


@pytest.mark.parametrize(("name", "module"), [("tilelang", dsa_tilelang_kernels), ("cudnn", dsa_cudnn_kernels)])
def test_megatrons_kernel_is_called_in_megatrons_layout(name, module, monkeypatch):
    """Its kernels need a GPU, so its own plain version of them stands in."""

    def plain(query, key, *rest):
        return dsa._unfused_absorbed_dsa_fn(query, key, *rest, mask=torch.zeros(len(query), len(key)))

    monkeypatch.setattr(module, "run_fused_absorbed_sparse_attention", plain)
    monkeypatch.setattr(megatron_attention, "find_spec", lambda _: True)
    selection, actual = layer_pass("cpu", torch.float32, name)()
    _, expected = layer_pass("cpu", torch.float32)()
    assert not isinstance(selection, KeyMask) and max(map(error, actual, expected)) < 1e-4


def test_a_kernel_of_megatrons_that_cannot_run_stops_the_run(monkeypatch):
    with pytest.raises(UserError, match="declines 4 heads"):
        layer_pass("cpu", torch.float32, "tilelang")()
    monkeypatch.setattr(megatron_attention, "find_spec", lambda package: package != "flash_mla")
    with pytest.raises(UserError, match="cudnn needs flash_mla"):
        layer_pass("cpu", torch.float32, "cudnn")


@gpu
def test_tilelang_agrees_with_our_kernels():
    sizes = TINY | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "index_topk": 64}
    passes = [layer_pass("cuda", torch.bfloat16, name, sizes)()[1] for name in ("tilelang", "triton")]
    assert max(map(error, *passes)) < 0.05
