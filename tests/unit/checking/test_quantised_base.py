"""What `check` and `rehearse` make of a quantised base, FP8 training and the choices that are replayed."""

import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.rehearsal.miniature import shrink
from nemo_rl.checking.rehearsal.run import launches_of
from nemo_rl.checking.suggestions import Search
from nemo_rl.checking.text import paragraphs
from nemo_rl.checking.verdict import judge
from nemo_rl.checkpointing.base import BaseWeights, random_tensor
from nemo_rl.models.locations import exported
from nemo_rl.models.lora import kind_of
from nemo_rl.models.saved import BASE_PRECISION
from nemo_rl.models.stored import find_tensors
from nemo_rl.planning.fp8_training import training_modules
from nemo_rl.planning.hardware import GPUS, USABLE, gpu_named, gpu_problems
from nemo_rl.planning.memory import estimate_memory
from nemo_rl.planning.replay_memory import replay_bytes
from nemo_rl.records.replay import KeptSets
from nemo_rl.records.selections import packed
from tests.support import one_process
from tests.support.recipes import FP8, TINY, lora, megatron

ONE_NODE, SMALL = "grpo-glm5.2-1n8g-megatron-qlora", "grpo-qwen2.5-1.5b-1n1g-megatron-lora"
FP8_TRAINING = megatron(**{"fp8_cfg.enabled": "true"})
PUBLISHED = {
    "fp8": ("dapo-glm5.2-8n8g-megatron-lora-fp8", "policy.model_name=zai-org/GLM-5.2-FP8"),
    "int4": ("grpo-kimi-k2.5-16n8g-megatron-lora",),
    "mxfp4": ("grpo-gptoss-20b-1n8g-megatron-lora",),
}


def planned(recipe, *overrides):
    found = Subject(recipe, overrides).diagnose()
    assert not found.errors
    return found.recipe.config, found.plan


def test_glm_5_2_fits_one_node_with_room_for_uneven_routing():
    verdict = judge(Subject(ONE_NODE), GPUS["H200"])
    memory, plan = verdict.resources.memory, verdict.diagnosis.plan
    assert plan.colocated and plan.devices == 8 and memory.peak <= USABLE * GPUS["H200"].memory
    in_int4 = plan.model.parameters * (1 / 2 + 2 / 32) / 8
    for held in (memory.stages[0].phases["refit"][part] for part in ("weights", "engine weights")):
        assert 1 < held / in_int4 < 1.1
    assert "in int4, quantised as it loads: 421 GB, against 1.49 TB in bfloat16" in next(paragraphs(verdict))


def test_a_recipe_that_does_not_fit_is_told_the_most_exact_base_that_does():
    def hint(gibibytes):
        return judge(Subject(SMALL), gpu_named(gibibytes)).warnings[0].remedy.splitlines()[-1].partition(": ")

    words, _, overrides = hint("12")
    assert (words, overrides) == ("  It fits with a quantised base", f"{BASE_PRECISION}=fp8")
    assert not judge(Subject(SMALL, shlex.split(overrides)), gpu_named("12")).warnings
    words, _, overrides = hint("8")
    assert "a GPU needs" in words and overrides == f"{BASE_PRECISION}=int4"


def test_a_quantised_base_is_suggested_only_where_no_layout_fits_without():
    def best(gibibytes):
        found = (subject := Subject(SMALL)).diagnose()
        return Search(subject, found.recipe.config, found.model, gpu_named(gibibytes), None).best()[0]

    assert BASE_PRECISION not in " ".join(best("80").overrides)
    tight = best("12")
    assert any(own.startswith(BASE_PRECISION) for own in tight.overrides)
    assert judge(Subject(SMALL, tight.overrides), gpu_named("12")).resources.memory.peak == tight.peak_memory


def test_a_shard_that_would_halve_a_byte_is_refused():
    overrides = [
        *lora(base_precision="nf4"),
        "+policy.hf_config_overrides={intermediate_size:6}",
        "cluster.cpu_ranks=2",
    ]
    (error,) = Subject(TINY, [*overrides, *megatron(tp=2)]).diagnose().errors
    assert "3 columns" in error.cause and not Subject(TINY, overrides).diagnose().errors


def test_fp8_training_keeps_less_for_the_backward_pass_and_needs_hopper():
    recipe = "grpo-glm5.2-mini-1n1g-megatron", *megatron(activation_checkpointing="false")
    plain, in_fp8 = planned(*recipe), planned(*recipe, *FP8_TRAINING)
    before, after = (estimate_memory(*own, GPUS["H100"]).stages[0].phases["training"] for own in (plain, in_fp8))
    assert after["weights"] == before["weights"] and 0.9 < after["activations"] / before["activations"] < 1
    assert {name for name, gpu in GPUS.items() if not any(gpu_problems(in_fp8[0], gpu))} == {"H100", "H200"}
    assert not any(gpu_problems(planned(*recipe, *FP8_TRAINING, *megatron(reference_kernels="[fp8]"))[0], GPUS["A100"]))


@pytest.mark.parametrize("length", [16, 17, 24, 45])
def test_the_bytes_of_an_episodes_choices_are_those_of_its_records(length):
    keys = ["policy.indexer_replay.enabled=true", "policy.generation={top_k:5,max_new_tokens:3}"]
    config, plan = planned(TINY, *keys, f"policy.max_total_sequence_length={length}")
    first_keys = np.packbits(np.broadcast_to(np.arange(64) < 16, (length, 2, 64)), 2, bitorder="little")
    sets = KeptSets.of([np.arange(5)] * 3)
    assert replay_bytes(config, plan.model.architecture, length) == {
        "selections": sum(map(len, packed(first_keys, 0, 16))),
        "kept_sets": sets.tokens.nbytes + sets.sizes.nbytes,
    }


@pytest.mark.parametrize("form", PUBLISHED)
def test_the_miniature_of_a_published_base_is_a_checkpoint_in_its_form(form, tmp_path):
    real, plan = planned(*PUBLISHED[form], f"{BASE_PRECISION}={form}")
    small, launched = next(launches_of(plan, real.changed(shrink(real, plan, tmp_path, offline=True).changes), 0))
    ours, theirs = launched.model.quantisation, plan.model.quantisation
    assert replace(ours, modules=theirs.modules) == theirs and theirs.is_published
    assert set(map(kind_of, ours.modules)) == set(map(kind_of, theirs.modules))
    model, cpu = launched.model, torch.device("cpu")
    base = BaseWeights(model, find_tensors(small.policy.model_name, model), 0, cpu)
    weight = [own for own in model.weights if ours.covers(own) and own.expert][-1]
    at = exported(weight, model.architecture)
    drawn = random_tensor(at.name, at.shape, 0, model.architecture.init_std, cpu)[at.index]
    assert (base.read(weight) - (drawn.T if at.transposed else drawn)).norm() < 0.15 * drawn.norm()


def test_a_miniature_of_two_layers_keeps_one_in_fp8(tmp_path):
    real, plan = planned(SMALL, *FP8_TRAINING, *megatron(first_last_layers_bf16="true"))
    small, launched = next(launches_of(plan, real.changed(shrink(real, plan, tmp_path, offline=True).changes), 0))
    assert {module.split(".")[2] for module in training_modules(small.policy, launched.model)} == {"1"}


REHEARSALS = {
    **{form: ((*own, f"{BASE_PRECISION}={form}"), [f"in {form}, read from"]) for form, own in PUBLISHED.items()},
    "on load": ((ONE_NODE,), ["in int4, quantised as it loads"]),
    "fp8 training and replay": (
        (
            "grpo-glm5.2-5layer-1n4g-megatron",
            *FP8_TRAINING,
            *FP8,
            *megatron(first_last_layers_bf16="true", num_layers_at_start_in_bf16=3),
            "policy={indexer_replay:{enabled:true},generation:{top_k:20}}",
        ),
        ["products that are rounded to FP8", "Indexer replay", "Sampling replay", "Kept out of FP8"],
    ),
    "exact": (("grpo-smollm2-135m-1n1g-megatron", "policy.generation.exact=true"), ["needs a GPU: off", "to the bit"]),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [own if own == "mxfp4" else pytest.param(own, marks=pytest.mark.nightly) for own in REHEARSALS]
)
def test_a_recipe_rehearses_and_says_what_that_showed(case):
    recipe, expected = REHEARSALS[case]
    output = one_process.run("rehearse", "--offline", "--in-process", "--config", *recipe).stdout
    assert "The rehearsal passed" in output and all(text in output for text in expected)
