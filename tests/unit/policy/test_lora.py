"""Adapters against float64 maths and PEFT. test_layouts.py holds every layout to one rank's results."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from nemo_rl.checkpointing.export import export, export_adapter
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.errors import UserError
from nemo_rl.planning.plan import make_plan
from nemo_rl.runtime.specs import policy_spec
from tests.support.adapters import EVERYTHING, Float64, in_peft, trained_adapter
from tests.support.models import FAMILIES, load_reference, random_samples, read_tensors, reference_logprobs
from tests.support.ranks import on_ranks
from tests.support.recipes import lora, megatron, on_checkpoint, tiny
from tests.support.saving import go_on, store_at, unbroken
from tests.support.training import SAMPLING, Outcome, total, two_updates, whole, worst_error
from tests.unit.policy.test_families import reference_pass

pytestmark = pytest.mark.slow

SHARED = {"expert_layout": "shared_outer"}
ALONE = "q_a_proj kv_a_proj_with_mqa q_b_proj kv_b_proj o_proj shared_experts.up_proj experts.down_proj lm_head"
ALIKE = ("glm5", "glm4.5", "deepseek-v3", "deepseek-v3.2", "qwen3-moe", "qwen3.5")  # their targets are in the others
CASES = {family: (family, {"target_modules": "[all-linear,lm_head]"}) for family in FAMILIES if family not in ALIKE}
CASES |= {target: ("glm5.2", {"target_modules": target}) for target in ALONE.split()}
CASES |= {
    "q and v": ("qwen2", {"target_modules": "[q_proj,v_proj]", "dim": 3, "alpha": 9}),
    "per expert": ("glm5.2", {"target_modules": EVERYTHING}),
    "shared outer": ("glm5.2", {"target_modules": EVERYTHING} | SHARED),
    "all merged": ("glm5.2", {"target_modules": EVERYTHING, "merged_modules": "'*'"} | SHARED),
}
# Each loads what the one before it saved.
CHAINS = {
    "per expert": ("glm5.2", {"target_modules": EVERYTHING}, [megatron(tp=2, ep=2, etp=2), megatron(pp=2, ep=2)]),
    "shared outer": ("glm4.7-flash", SHARED, [megatron(cp=2, ep=4), megatron(tp=2, etp=2)]),
    "tied": ("qwen2", {"target_modules": "[all-linear,lm_head]"}, [megatron(pp=2, tp=2), []]),
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("nccl", marks=pytest.mark.gpu)])
def runs(request, checkpoints):
    jobs = {
        name: (two_updates, [*on_checkpoint(checkpoints[family]), *trained_adapter(**settings)])
        for name, (family, settings) in CASES.items()
    }
    return {name: ranks[0] for name, ranks in on_ranks(1, jobs, request.param).items()}


def assert_scores_alike(model, logprobs, step):
    for index, sample in enumerate(random_samples(step)):
        expected = reference_logprobs(model, sample, SAMPLING.temperature).detach()
        np.testing.assert_allclose(logprobs[index], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_logprobs_and_gradients_match_float64(runs, checkpoints, case):
    model, ours = Float64(checkpoints[CASES[case][0]], whole([runs[case]["start"]])), Outcome.of([runs[case][1]])
    for index, expected in enumerate(reference_pass(model, 1)):
        np.testing.assert_allclose(ours.logprobs[index], expected.detach(), atol=1e-4, rtol=0)
    error, name = worst_error(ours.gradients, {name: factor.grad for name, factor in model.factors.items()})
    assert error < 1e-4, name


def test_two_clipped_updates_match_torch_adamw(runs, checkpoints):
    start = whole([runs["shared outer"]["start"]])
    model = Float64(checkpoints["glm5.2"], start)
    optimizer = torch.optim.AdamW(model.factors.values(), lr=1e-2, eps=1e-3, weight_decay=0.1)
    for step in (1, 2):
        optimizer.zero_grad()
        reference_pass(model, step)
        norm = torch.nn.utils.clip_grad_norm_(model.factors.values(), 0.5)
        assert norm > 0.5 and runs["shared outer"][step]["update"].grad_norm == pytest.approx(norm.item(), rel=1e-4)
        optimizer.step()
    expected = {name: factor.detach() for name, factor in model.factors.items()}
    assert worst_error(whole([runs["shared outer"]["end"]]), expected, start)[0] < 1e-3


@pytest.mark.parametrize("case", ["qwen2", "per expert"])
def test_the_reference_is_the_base(runs, checkpoints, case):
    assert_scores_alike(load_reference(checkpoints[CASES[case][0]]), total([runs[case]["reference"]]).logprobs, 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def chains(checkpoints, folder):
    jobs, alone = {}, {}
    for name, (family, settings, layouts) in CHAINS.items():
        base = [*on_checkpoint(checkpoints[family]), *trained_adapter(**settings)]
        jobs |= {(name, step): (go_on, base + layout, folder / name) for step, layout in enumerate(layouts, start=1)}
        alone[name] = (unbroken, base, 2)
    return on_ranks(4, jobs) | on_ranks(1, alone)


def first_checkpoint(folder, name):
    return store_at(folder / name).newest_first()[-1]


@pytest.mark.parametrize("name", CHAINS)
def test_a_checkpoint_holds_the_adapter_alone_and_resumes_at_another_layout(chains, folder, name):
    (alone,) = chains[name]
    assert worst_error(Outcome.of(chains[name, 2]).weights, Outcome.of([alone[2]]).weights, whole([alone[0]]))[0] < 1e-3
    assert [key for key in StoredTensors(first_checkpoint(folder, name).tensors).blocks if ".lora_" not in key] == [
        "base.witness"
    ]


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.nightly
def test_an_export_gives_the_same_logprobs_in_peft_and_merged_in_transformers(
    chains, folder, checkpoints, tmp_path, caplog, name
):
    base, logprobs = checkpoints[CHAINS[name][0]], Outcome.of(chains[name, 2]).logprobs
    export_adapter(first_checkpoint(folder, name), tmp_path / "adapter")
    assert "vLLM would leave out" in caplog.text and ("kv_b_proj" in caplog.text) == (name != "tied")
    assert_scores_alike(in_peft(base, tmp_path / "adapter"), logprobs, 2)
    export(first_checkpoint(folder, name), tmp_path / "merged", file_bytes=1 << 30)
    assert_scores_alike(load_reference(tmp_path / "merged"), logprobs, 2)
    assert read_tensors(tmp_path / "merged").keys() == read_tensors(base).keys() | {"lm_head.weight"}


def test_an_adapter_is_not_merged_into_another_base(chains, folder, checkpoints, tmp_path):
    other = tmp_path / "other"
    other.mkdir()
    save_file({k: v * 1.01 for k, v in read_tensors(checkpoints["qwen2"]).items()}, other / "model.safetensors")
    with pytest.raises(UserError, match="for other base weights"):
        export(first_checkpoint(folder, "tied"), tmp_path / "merged", 1 << 30, base=str(other))
    assert not (tmp_path / "merged").exists()


@pytest.fixture(scope="module")
def made_by_peft(checkpoints, tmp_path_factory):
    torch.manual_seed(0)
    targets = ["q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj", "o_proj", "lm_head"]
    config = LoraConfig(r=8, lora_alpha=4, target_modules=targets, init_lora_weights=False)
    model = get_peft_model(load_reference(checkpoints["glm5.2"]), config)
    model.save_pretrained(path := tmp_path_factory.mktemp("peft"))
    overrides = lora(alpha=4, target_modules=json.dumps(targets), restore_from=path)
    return model, path, [*on_checkpoint(checkpoints["glm5.2"]), *overrides]


def test_an_adapter_from_peft_has_pefts_logprobs_and_gradients(made_by_peft):
    model, _, overrides = made_by_peft
    ours = Outcome.of([rank[1] for rank in on_ranks(2, {0: (two_updates, overrides + megatron(tp=2))})[0]])
    for index, expected in enumerate(reference_pass(model, 1)):
        np.testing.assert_allclose(ours.logprobs[index], expected.detach(), atol=1e-4, rtol=0)
    trained = ((name, parameter.grad) for name, parameter in model.named_parameters() if parameter.requires_grad)
    theirs = {name.removeprefix("base_model.model.").replace(".default", ""): own for name, own in trained}
    assert worst_error(ours.gradients, theirs)[0] < 1e-4


def spec_of(overrides):
    config = tiny(*overrides)
    return policy_spec(config, make_plan(config))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lora(dim=4), "rank 8 and alpha 4"),
        (lora(target_modules="o_proj"), "holds .*lm_head.lora_B.weight, which the recipe does not adapt"),
        (lora(target_modules="all-linear"), "lacks .*mlp.gate_proj.lora_A"),
        (lora(restore_from="/etc"), "cannot be read"),
    ],
)
def test_an_adapter_that_does_not_fit_the_recipe_is_refused(made_by_peft, change, expected):
    with pytest.raises(UserError, match=expected):
        spec_of(made_by_peft[2] + change)


@pytest.mark.parametrize(
    "variant", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"alora_invocation_tokens": [1]}, {"bias": "all"}]
)
def test_a_variant_of_lora_is_refused(made_by_peft, tmp_path, variant):
    file = shutil.copytree(made_by_peft[1], tmp_path / "a") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | variant))
    with pytest.raises(UserError, match=f"it sets {next(iter(variant))}"):
        spec_of(made_by_peft[2] + lora(restore_from=file.parent))


def test_our_export_starts_a_run_in_either_layout_only_if_the_experts_share(chains, folder, checkpoints, tmp_path):
    export_adapter(checkpoint := first_checkpoint(folder, "shared outer"), tmp_path / "a")
    overrides = [*on_checkpoint(checkpoints["glm4.7-flash"]), *trained_adapter(restore_from=tmp_path / "a")]
    spec, stored = spec_of(overrides + lora(**SHARED)), StoredTensors(checkpoint.tensors)
    for factor in spec.model.lora.factors(spec.model.weights):
        assert torch.equal(spec.initial_value(factor, torch.device("cpu")), stored.read(factor.name))

    tensors = load_file(tmp_path / "a" / "adapter_model.safetensors")
    tensors["base_model.model.model.layers.2.mlp.experts.5.up_proj.lora_A.weight"] += 1
    save_file(tensors, tmp_path / "a" / "adapter_model.safetensors")
    assert spec_of(overrides).adapter_file
    with pytest.raises(UserError, match=r"do not share .*experts\.5\.up_proj"):
        spec_of(overrides + lora(**SHARED))
