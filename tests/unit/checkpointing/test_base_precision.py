"""`peft.base_precision` from the files to the export. test_quantised_base.py has the trainer."""

import json
import random
from functools import partial

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from nemo_rl.checkpointing.changes import check_adapter, check_changes
from nemo_rl.checkpointing.four_bits import to_int4, to_mxfp4, to_nf4
from nemo_rl.checkpointing.fp8 import quantise
from nemo_rl.checkpointing.regions import from_fp8, quantised_region
from nemo_rl.cli.export import export
from nemo_rl.config import load_config
from nemo_rl.errors import UserError
from nemo_rl.models.model import read_model
from tests.support.adapters import Float64
from tests.support.models import load_reference, random_samples, read_tensors, reference_logprobs
from tests.support.quantised import in_fp8, in_int4, in_nf4, projections, quantised_copies, write
from tests.support.recipes import TINY, lora, on_checkpoint
from tests.support.saving import store_at
from tests.unit.checkpointing.test_earlier_stages import CPU, PPO, errors, of_export, save, spec_of, start

QUANTISERS = {
    "fp8": (lambda matrix: from_fp8(*quantise(matrix, True)), partial(in_fp8, powers_of_two=True)),
    "int4": (to_int4, in_int4),
    "nf4": (to_nf4, in_nf4),
}


def adapter(form, **settings):
    return lora(**{"dim": 2, "alpha": 6, "target_modules": "[o_proj,down_proj]", "base_precision": form} | settings)


def random_matrix(rng, form):
    """Its rows differ in size, and its width may cut a block or a group."""
    shape = rng.choice([3, 96, 260]), rng.choice([32, 96, 192, 576] if form == "int4" else [16, 48, 192, 576])
    generator = torch.Generator().manual_seed(rng.randrange(1000))
    sizes = 10.0 ** torch.randint(-3, 1, (shape[0], 1), generator=generator)
    return (torch.randn(shape, generator=generator) * sizes).bfloat16()


@pytest.mark.parametrize("form", QUANTISERS)
def test_any_region_is_quantised_as_that_region_of_the_whole(form):
    rng, (ours, theirs) = random.Random(0), QUANTISERS[form]
    for matrix in (random_matrix(rng, form) for _ in range(6)):
        expected = theirs(matrix)[1]
        for _ in range(5):
            rows, columns = (
                sorted(rng.sample(range(0, n + 1, step), 2)) for n, step in zip(matrix.shape, (1, 2), strict=True)
            )
            region = slice(*rows), slice(*columns)
            part = quantised_region(lambda blocks, matrix=matrix: ours(matrix[blocks]), matrix.shape, region)
            assert torch.equal(part.dequantised(torch.float32), expected[region])


@pytest.mark.parametrize("quantiser", [QUANTISERS["fp8"][0], to_int4, to_nf4, to_mxfp4])
def test_zeros_stay_zeros_and_other_values_stay_near(quantiser):
    matrix = torch.randn(256, 128, generator=torch.Generator().manual_seed(0))
    matrix[128:] = 0
    restored = quantiser(matrix).dequantised(torch.float32)
    assert not restored[128:].any() and (restored - matrix).norm() < 0.13 * matrix.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("quantiser", [QUANTISERS["fp8"][0], to_int4, to_nf4, to_mxfp4])
def test_a_gpu_quantises_to_the_bits_of_a_cpu(quantiser):
    """An export quantises on a CPU, and must merge into the values that the GPUs trained on."""
    matrix = (torch.randn(2048, 6144, generator=torch.Generator().manual_seed(0)) / 50).bfloat16()
    on_cpu, on_gpu = quantiser(matrix), quantiser(matrix.cuda())
    assert torch.equal(on_cpu.values, on_gpu.values.cpu()) and torch.equal(on_cpu.scales, on_gpu.scales.cpu())


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("zai-org/GLM-5.2-FP8", "fp8"),
        ("moonshotai/Kimi-K2.5", "int4"),
        ("openai/gpt-oss-20b", "mxfp4"),
        ("zai-org/GLM-5.2", "nf4"),
    ],
)
def test_a_published_model_is_held_in_little_more_than_its_stored_size(name, form):
    model = read_model(load_config(TINY, [*on_checkpoint(name), *adapter(form)]).policy, use_published_sizes=True)
    matrices = list(filter(model.form_of, model.served_outline))
    bits = {"fp8": 8 + 32 / 128**2, "int4": 4 + 16 / 32, "mxfp4": 4 + 8 / 32, "nf4": 4 + 32 / 64}[form]
    assert sum(w.size * model.copies(w) for w in matrices) > 0.9 * model.parameters
    assert all(1 <= model.quantisation.held_bytes(w) / (w.size * bits / 8) < 1.1 for w in matrices)


@pytest.fixture(scope="module")
def bases(checkpoints, tmp_path_factory):
    """By form, and by whether it is published: the checkpoint to train on, and the dequantised one."""
    kinds = [("fp8", True), ("int4", True), ("int4", False), ("nf4", False)]
    folders = (tmp_path_factory.mktemp("base") for _ in kinds)
    return {
        k: quantised_copies(checkpoints["llama"], f, *k, projections("^$")) for k, f in zip(kinds, folders, strict=True)
    }


def test_a_form_that_would_quantise_twice_or_nothing_is_refused(bases, checkpoints, tmp_path):
    published = on_checkpoint(bases["fp8", True][0])
    assert "is stored in fp8, and int4 would quantise it a second time" in errors(*published, *adapter("int4"))
    assert "a second time" in errors(*on_checkpoint(bases["fp8", True][0] / "config.json"), *adapter("int4"))
    assert "is not stored in MXFP4" in errors(*on_checkpoint(checkpoints["llama"]), *adapter("mxfp4"))
    assert "No matrix of this model" in errors(f"policy.model_name={checkpoints['llama']}", *adapter("mxfp4"))
    undeclared = json.loads((checkpoints["llama"] / "config.json").read_text())
    write(tmp_path, undeclared, read_tensors(bases["fp8", True][0]))
    with pytest.raises(UserError, match="is stored in fp8, unlike the rest"):
        of_export(tmp_path, *adapter("int4"))
    head = quantised_copies(checkpoints["llama"], tmp_path / "head", "fp8", True, lambda name, _: "lm_head" in name)[0]
    assert "only the layers' projections can be held so" in errors(*on_checkpoint(head), *adapter("fp8"))


def test_a_critic_on_the_policys_base_has_its_precision():
    with pytest.raises(UserError, match=r"runs on the policy's base, and .*base_precision is int4"):
        spec_of(*adapter("int4"), "value.megatron_cfg.peft.base_precision=nf4", recipe=f"{PPO}-lora")


def assert_scores_as(model, expected):
    for sample in random_samples(0, groups=2, group_size=1):
        ours, theirs = reference_logprobs(model, sample), reference_logprobs(expected, sample)
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def factors_of(values):
    return {name: tensor for name, tensor in values.items() if ".lora_" in name}


@pytest.mark.parametrize(
    "kind", [("int4", False), *(pytest.param(k, marks=pytest.mark.nightly) for k in [("nf4", False), ("fp8", True)])]
)
def test_an_export_has_the_values_that_the_adapter_was_trained_on(bases, tmp_path, kind):
    source, dequantised = bases[kind]
    trained = Float64(dequantised, factors_of(save(tmp_path / "run", *on_checkpoint(source), *adapter(kind[0]))))
    export(tmp_path / "run", tmp_path / "merged", merged=True)
    assert_scores_as(load_reference(tmp_path / "merged"), trained)
    export(tmp_path / "run", tmp_path / "out")
    if kind[1]:  # the base is the published one
        assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
            source
        )
    else:
        assert_scores_as(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out" / "adapter"), trained)
    with pytest.raises(UserError, match="--fp8 would quantise it again"):
        export(tmp_path / "run", tmp_path / "again", fp8=True)


@pytest.mark.parametrize("kind", [("fp8", True), ("int4", False)])
def test_a_quantised_export_has_the_stored_bits_but_for_merged_targets(bases, tmp_path, kind):
    save(tmp_path / "run", *on_checkpoint(bases[kind][0]), *adapter(kind[0], merged_modules="o_proj"))
    export(tmp_path / "run", tmp_path / "out", quantised=True)
    written, published = read_tensors(tmp_path / "out" / "base"), read_tensors(bases[kind[0], True][0])
    assert [t.dtype for name, t in written.items() if "o_proj" in name] == [torch.float32] * 4
    ours, theirs = ({n: t.double() for n, t in own.items() if "o_proj" not in n} for own in (written, published))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert of_export(tmp_path / "out" / "base", *adapter(kind[0])).model.quantisation.is_published


@pytest.fixture(scope="module")
def on_int4(bases, tmp_path_factory):
    run, base = tmp_path_factory.mktemp("int4") / "run", on_checkpoint(bases["int4", False][0])
    return run, base, save(run, *base, *adapter("int4"))


@pytest.mark.parametrize("form", ["null", "nf4"])
def test_a_checkpoint_is_neither_resumed_nor_scored_on_another_precision(on_int4, form):
    run, base, _ = on_int4
    checkpoint, model = store_at(run).newest_first()[0], spec_of(*base, *adapter(form)).model
    with pytest.raises(UserError, match=r"base_precision\n  It changes the model: .* has int4"):
        check_changes(checkpoint, load_config(TINY, [*base, *adapter(form)]).settings(), model)
    with pytest.raises(UserError, match="was trained with int4"):
        check_adapter(checkpoint, model, "")


@pytest.mark.slow
def test_a_later_run_gets_the_base_that_the_adapter_was_trained_on(bases, on_int4, tmp_path):
    run, expected = on_int4[0], read_tensors(bases["int4", False][1])
    save(tmp_path / "plain", f"policy.model_name={run}", *adapter("null"))
    for spec in (
        start(run, *adapter("int4")),
        start(run, *adapter("null")),
        start(tmp_path / "plain", *adapter("int4")),
    ):
        assert spec.continues_adapter
        assert all(torch.equal(spec.initial_value(w, CPU), expected[w.name]) for w in spec.model.weights)
    export(tmp_path / "plain", tmp_path / "out")
    torch.testing.assert_close(read_tensors(tmp_path / "out" / "base"), expected, rtol=0, atol=0)

    export(run, tmp_path / "merged", merged=True)
    whole, merged = start(run), read_tensors(tmp_path / "merged")
    assert all(torch.equal(whole.initial_value(w, CPU), merged[w.name]) for w in whole.model.weights)
    assert "nf4 would quantise it a second time" in errors(f"policy.model_name={run}", *adapter("nf4"))
    assert "would be quantised again" in errors(f"policy.model_name={run}", *adapter("int4", dim=4))


@pytest.mark.parametrize("earlier", [[], adapter("null")])
def test_an_unquantised_runs_checkpoint_is_quantised_as_it_loads(checkpoints, tmp_path, earlier):
    save(tmp_path / "run", *on_checkpoint(checkpoints["llama"]), *earlier)
    plain, quantised = (start(tmp_path / "run", *adapter(form)) for form in ("null", "int4"))
    for weight in filter(quantised.model.form_of, quantised.model.outline[1]):
        assert torch.equal(quantised.initial_value(weight, CPU), in_int4(plain.initial_value(weight, CPU))[1])
    assert len(quantised.model.quantisation.modules) == 28
