"""Runs with planted causes of mismatch. In float32 nothing else differs, so each cause's true size is known."""

import json
import re

import pytest

from tests.functional.test_dumps import BRANCHING
from tests.functional.test_resume import everything
from tests.support import recipes
from tests.support.one_process import failure, run, train
from tests.support.recipes import FP8, SHORT, TINY, lora, megatron

pytestmark = pytest.mark.slow

NO_GUARD = "policy.generation.guard={max_probe_error:9,max_logprob_error:9}"
MEASURED = [f"policy.{name}_replay={{enabled:true,measure_only:true}}" for name in ("router", "indexer")]
ONE_STEP = [
    "grpo.max_num_steps=1",
    "policy.generation.max_new_tokens=12",
    "env.letters.reward=nemo_rl.environments.toy.coin_flip",  # so that the loss skips no group
    "loss_fn.reference_policy_kl_type=k1",
    NO_GUARD,
]
STALE = [
    *ONE_STEP,
    "grpo={max_num_steps:2,num_prompts_per_step:8,mismatch_breakdown:{num_responses:64}}",
    "grpo.async_grpo.in_flight_weight_updates=false",
]
NOTHING = pytest.approx(0, abs=1e-5)


def diagnosis(path):
    return json.loads(run("diagnose", path, "--json").stdout)


def parts_of(folder, *overrides, **options):
    """The breakdown's parts by cause, and the last step's error over all its tokens, from its dump."""
    metrics = train(folder, *overrides, f"grpo.rollout_dumps.write_dir={folder}/dumps", **options)[-1]
    report = diagnosis(folder / "dumps")
    parts = {part["cause"]: part for part in report["breakdown"]["parts"]}
    whole = report["all"]["error"]
    assert sum(part["error"] or 0 for part in parts.values()) == pytest.approx(whole, abs=1e-6)
    assert metrics["mismatch/total"] == pytest.approx(whole, abs=1e-6)
    assert metrics["train/gen_kl_error"] == pytest.approx(-report["all"]["bias"], abs=1e-5)  # the loss saw the same
    return parts, whole


def sizes(parts):
    return {cause: part["error"] for cause, part in parts.items()}


def only(**planted):
    return dict.fromkeys(["staleness", "routing", "indexer", "quantisation", "rest"], NOTHING) | planted


def nightly(*values):
    return pytest.param(*values, marks=pytest.mark.nightly)


@pytest.mark.parametrize(
    ("cause", "engine", "overrides"),
    [
        nightly("routing", "mismatched:RoutesOtherwise", []),
        nightly("quantisation", None, FP8),
        nightly("quantisation", None, [*FP8, *lora(), "policy.generation.vllm_cfg.pow2_weight_scaling_factors=true"]),
    ],
)
def test_a_cause_alone_has_the_whole_error_with_the_choices_that_it_flips(tmp_path, cause, engine, overrides):
    parts, whole = parts_of(tmp_path, *ONE_STEP, *MEASURED, *overrides, engine=engine)
    assert whole > 0.005 and sizes(parts) == only(**{cause: pytest.approx(whole, abs=1e-5)})


@pytest.mark.parametrize(
    ("first", "second", "engine", "overrides"),
    [
        ("indexer", "routing", "mismatched:RoutesAndSelectsOtherwise", []),
        nightly("indexer", "quantisation", "mismatched:SelectsOtherwise", FP8),
        nightly("routing", "quantisation", "mismatched:RoutesFarOtherwise", FP8),
    ],
)
def test_of_two_causes_the_larger_is_what_its_key_removes(tmp_path, first, second, engine, overrides):
    overrides = [*ONE_STEP, *MEASURED, *overrides]
    parts, whole = parts_of(tmp_path / "both", *overrides, engine=engine)
    after, left = parts_of(tmp_path / "one", *overrides, parts[first]["override"], engine=engine)
    expected = {first: pytest.approx(whole - left, abs=1e-5), second: pytest.approx(left, abs=1e-5)}
    assert min(whole - left, left) > 0.005 and sizes(parts) == only(**expected) and list(parts)[1:3] == [first, second]
    assert after[first]["error"] == 0 and after[first]["alone"] == expected[first] == parts[first]["alone"]


@pytest.mark.nightly
def test_old_weights_alone_have_the_whole_error(tmp_path):
    parts, whole = parts_of(tmp_path, *STALE, *MEASURED, "policy.generation.temperature=0.7", recipe=f"{TINY}-async")
    assert whole > 0.02 and sizes(parts) == only(staleness=pytest.approx(whole, abs=1e-5))
    assert parts["staleness"]["override"] == "grpo.async_grpo.enabled=false"


def test_old_weights_and_fp8_are_told_apart(tmp_path):
    overrides = [*STALE, *FP8, *megatron(**{"optimizer.lr": 1e-3})]
    parts, whole = parts_of(tmp_path / "stale", *overrides, recipe=f"{TINY}-async")
    train(
        tmp_path / "fresh",
        *overrides,
        parts["staleness"]["override"],
        "grpo.mismatch_breakdown.period=2",
        recipe=f"{TINY}-async",
    )
    of_fp8 = diagnosis(tmp_path / "fresh")["breakdown"]["error"]
    assert whole > 1.5 * of_fp8 and parts["rest"]["error"] == NOTHING
    assert parts["quantisation"]["error"] == pytest.approx(of_fp8, rel=0.25)
    assert parts["staleness"]["error"] == pytest.approx(whole - of_fp8, abs=3 * parts["staleness"]["standard_error"])
    assert parts["routing"]["error"] is None and "the rest, which is negligible" in parts["routing"]["note"]


def test_the_step_that_the_guard_stops_is_broken_down(tmp_path):
    overrides = [*MEASURED, "grpo.mismatch_breakdown.period=0", "policy.generation.guard.max_probe_error=9"]
    errors = failure(tmp_path, *overrides, engine="mismatched:SelectsOtherwise")
    report = diagnosis(re.search(r"nemo-rl diagnose (\S+)", errors)[1])
    assert report["breakdown"] == diagnosis(tmp_path)["breakdown"]
    parts = {part["cause"]: part for part in report["breakdown"]["parts"]}
    assert sizes(parts) == only(indexer=pytest.approx(report["all"]["error"], abs=1e-5))


@pytest.mark.nightly
def test_another_temperature_is_blamed_on_no_cause(tmp_path):
    failure(tmp_path, *MEASURED, engine="faults:SamplesTooHot")
    breakdown = diagnosis(tmp_path)["breakdown"]
    parts = {part["cause"]: part for part in breakdown["parts"]}
    assert sizes(parts) == only(rest=pytest.approx(breakdown["error"], abs=1e-5))
    assert "another temperature" in parts["rest"]["note"]


@pytest.mark.parametrize("variant", [[], nightly(lora())])
def test_measuring_changes_no_bit_of_training(tmp_path, variant):
    def trained(folder, *overrides):
        saving = f"checkpointing={{enabled:true,checkpoint_dir:'{folder}/saved'}}"
        train(folder, *FP8, *variant, "policy.precision=bfloat16", saving, *overrides)
        metrics, *others = everything(folder)
        measured = [row["step"] for row in metrics if "mismatch/routing" in row]
        return measured, [{name: row[name] for name in row if "mismatch/" not in name} for row in metrics], others

    steps, *plain = trained(tmp_path / "plain", "grpo.mismatch_breakdown.period=0")
    assert steps == [] and trained(tmp_path / "measured", "grpo.mismatch_breakdown.period=1", *MEASURED) == (
        [1, 2],
        *plain,
    )


@pytest.mark.nightly
def test_the_parts_are_the_same_on_several_ranks(tmp_path):
    overrides = [*SHORT, *ONE_STEP, *MEASURED, *FP8, "policy.generation.vllm_cfg.pow2_weight_scaling_factors=true"]
    (metrics,) = recipes.train(tmp_path, *overrides, "cluster.cpu_ranks=2", *megatron(tp=2, ep=2))
    parts = {cause: metrics[f"mismatch/{cause}"] for cause in only()}
    assert metrics["mismatch/total"] > 0.005 and parts == only(
        quantisation=pytest.approx(metrics["mismatch/total"], abs=1e-5)
    )


@pytest.mark.nightly
def test_an_agents_stale_trees_are_sampled_again(tmp_path):
    overrides = [*BRANCHING, *MEASURED, NO_GUARD, "grpo={max_num_steps:2,async_grpo:{in_flight_weight_updates:false}}"]
    metrics = train(tmp_path, *overrides, recipe=f"{TINY}-async")[-1]
    parts = {cause: metrics[f"mismatch/{cause}"] for cause in only()}
    assert metrics["mismatch/total"] > 0.005 and parts == only(
        staleness=pytest.approx(metrics["mismatch/total"], abs=1e-5)
    )
