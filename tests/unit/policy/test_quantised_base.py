"""An adapter on a quantised base, against float64 maths on the dequantised model."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_rl.kernels.quantised import QuantisedMatrix
from nemo_rl.planning.memory import Offload
from nemo_rl.planning.parameters import Stage
from nemo_rl.policy.layers.quantised_weight import values_of
from nemo_rl.policy.shards import holder_of
from tests.support.adapters import EVERYTHING, Float64, trained_adapter
from tests.support.models import load_reference, read_tensors
from tests.support.quantised import projections, quantised_copies
from tests.support.ranks import on_ranks
from tests.support.recipes import megatron, on_checkpoint
from tests.support.training import SAMPLING, Outcome, Rank, total, whole, worst_error
from tests.unit.policy.test_families import reference_pass
from tests.unit.policy.test_lora import assert_scores_alike

pytestmark = pytest.mark.slow


# The family, the form, whether the checkpoint is stored so, and which tensors are quantised.
FORMS = {
    "published fp8": ("glm5.2", "fp8", True, projections("weights_proj")),
    "published int4": ("glm5.2", "int4", True, lambda name, _: ".experts." in name),
    "published mxfp4": ("gpt-oss", "mxfp4", True, lambda _, tensor: tensor.dim() == 3),
    "mixed rows": ("qwen2", "int4", True, projections("k_proj")),
    "fp8": ("glm5.2", "fp8", False, projections("indexer|eh_proj")),
    "int4": ("glm5.2", "int4", False, projections("indexer|eh_proj", 32)),
    "nf4": ("glm5.2", "nf4", False, projections("indexer|eh_proj")),
}
LAYOUTS = {
    "one rank": (1, []),
    "tp": (2, megatron(tp=2, etp=2)),
    "ep": (2, megatron(ep=2)),
    "pp": (2, megatron(pp=2)),
    "cp": (2, megatron(cp=2, activation_checkpointing="true")),
}
_QUICK = {
    ("published fp8", "tp"),
    ("published int4", "ep"),
    ("published mxfp4", "tp"),
    ("mixed rows", "tp"),
    ("fp8", "pp"),
}
_QUICK |= {("int4", "tp"), ("nf4", "cp")}
CASES = [(form, layout) for form in FORMS for layout in LAYOUTS if (form, layout) != ("mixed rows", "ep")]


class Allocations(TorchDispatchMode):
    """Counts the floating tensors that are made, by shape."""

    def __init__(self):
        super().__init__()
        self.shapes = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        made = (t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.is_floating_point())
        self.shapes.update(tuple(tensor.shape) for tensor in made if not tensor.is_meta)
        return result


def one_update(device, overrides):
    rank = Rank(device, overrides)
    trainer, model = rank.trainer, rank.spec.model
    start = rank.weights()
    trainer.offload(Offload(1, True))  # as beside a colocated engine
    left = sum(buffer.untyped_storage().nbytes() for buffer in trainer.model.buffers())
    trainer.reload()
    quantised = [shard for shard in trainer.base if isinstance(shard.data, QuantisedMatrix)]
    layout, config = rank.spec.layout, rank.spec.config.megatron_cfg
    stage = Stage.of(model, config, layout, torch.distributed.get_rank() * len(layout.stages) // layout.ranks)
    return {
        "start": start,
        1: rank.update(1),
        "reference": trainer.forward(rank.share(rank.samples(1)), SAMPLING, reference=True),
        "base": [(s.weight.name, s.weight.shape, s.region, values_of(s.data, torch.float32).cpu()) for s in quantised],
        "bytes": sum(own.nbytes for own in (*trainer.model.parameters(), *trainer.model.buffers())),
        "planned": stage.weight_bytes(4),  # as `check` says
        "left on the device": left,
    }


@pytest.fixture(scope="module")
def models(checkpoints, tmp_path_factory):
    return {
        name: quantised_copies(checkpoints[family], tmp_path_factory.mktemp("base"), *rest)
        for name, (family, *rest) in FORMS.items()
    }


def recipe(models, form, **settings):
    targets = EVERYTHING if FORMS[form][0] == "glm5.2" else "all-linear"
    adapter = trained_adapter(base_precision=FORMS[form][1], target_modules=targets, **settings)
    return [*on_checkpoint(models[form][0]), *adapter]


def check_against_float64(models, cases, device="cpu"):
    jobs = {count: {} for count, _ in (LAYOUTS[layout] for _, layout in cases)}
    for form, layout in cases:
        jobs[LAYOUTS[layout][0]][form, layout] = (one_update, recipe(models, form) + LAYOUTS[layout][1])
    for (form, layout), ranks in (item for count in jobs for item in on_ranks(count, jobs[count], device).items()):
        dequantised, ours = models[form][1], Outcome.of([rank[1] for rank in ranks])
        model = Float64(dequantised, whole(rank["start"] for rank in ranks))
        for index, expected in enumerate(reference_pass(model, 1)):
            np.testing.assert_allclose(ours.logprobs[index], expected.detach(), 0, 1e-4, err_msg=f"{form}, {layout}")
        error, name = worst_error(ours.gradients, {name: factor.grad for name, factor in model.factors.items()})
        assert error < 1e-4, (form, layout, name)
        assert_scores_alike(load_reference(dequantised), total(rank["reference"] for rank in ranks).logprobs, 1)
        assert all(rank["bytes"] == rank["planned"] and not rank["left on the device"] for rank in ranks)
        check_bits(whole(rank["base"] for rank in ranks), read_tensors(dequantised), FORMS[form][3])


def check_bits(held, expected, is_quantised):
    """Exactly the chosen matrices are held quantised, but for an MTP layer's, and each has the expected values."""
    expected = {name: t for name, t in expected.items() if is_quantised(name, t) and ".layers.4." not in name}
    for name in [name for name, tensor in expected.items() if tensor.dim() == 3]:
        experts, _, kind = name.rpartition(".")
        expected |= {f"{experts}.{n}.{kind}.weight": matrix.T for n, matrix in enumerate(expected.pop(name))}
    torch.testing.assert_close(held, expected, rtol=0, atol=0)


def test_every_form_has_the_dequantised_models_logprobs_and_gradients(models):
    check_against_float64(models, sorted(_QUICK))


@pytest.mark.nightly
@pytest.mark.parametrize("form", FORMS)
def test_every_form_does_at_every_layout(models, form):
    check_against_float64(models, [case for case in CASES if case[0] == form and case not in _QUICK])


@pytest.mark.gpu
def test_every_form_does_on_a_gpu(models):
    check_against_float64(models, [(form, "one rank") for form in FORMS], "nccl")


def copies_of_experts(device, overrides):
    """How often a layer's experts are made in floating point as it is built, and kept for the backward pass."""
    with Allocations() as built:
        rank = Rank(device, overrides)
    shape, kept = tuple(holder_of(rank.trainer.model.layers[1].mlp.experts.gate_up_proj).shape), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda t: t):
        rank.update(1, groups=1)
    return built.shapes[shape], kept.count(shape) + kept.count((shape[0], shape[2], shape[1]))


def test_no_dequantised_copy_is_made_while_loading_or_kept_for_the_backward_pass(models):
    """gpt-oss's experts are merged targets, whose matrices the forward pass dequantises."""
    quantised = recipe(models, "published mxfp4")
    jobs = {"quantised": quantised, "plain": quantised + trained_adapter(base_precision="null")}
    counts = on_ranks(1, {name: (copies_of_experts, overrides) for name, overrides in jobs.items()})
    assert counts["quantised"] == [(0, 0)] and all(counts["plain"][0])
