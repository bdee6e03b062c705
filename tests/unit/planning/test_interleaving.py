"""The plans of interleaved pipelines and of FSDP, and what they refuse."""

import random

import pytest
from megatron.core.pipeline_parallel.schedules import get_schedule_table
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

from nemo_rl.checking.rehearsal.passes import launch_keys
from nemo_rl.config import load_config
from nemo_rl.config.problems import RecipeError
from nemo_rl.models.model import read_model
from nemo_rl.planning.hardware import GPUS
from nemo_rl.planning.interleaving import format_layout, in_flight, parse_layout, ranges_of
from nemo_rl.planning.memory import estimate_memory
from nemo_rl.planning.plan import make_plan
from tests.support.recipes import FSDP, lora, megatron, on_checkpoint, tiny


def test_a_layout_reads_as_megatron_reads_it():
    rng = random.Random(0)
    drawn = [[rng.choice([0, 1, 1, 4, 12]) for _ in range(rng.randint(2, 9))] for _ in range(50)]
    assert [parse_layout(format_layout(sizes)) for sizes in drawn] == drawn
    for text in (*map(format_layout, drawn), "Et*3|(tt|)*29,m|L".replace("m|", "|m"), "E|(t|)*3|*2mL"):
        theirs = PipelineParallelLayerLayout.parse_str_to_list(text)
        assert parse_layout(text) == [[kind.name for kind in chunk].count("decoder") for chunk in theirs]


@pytest.mark.parametrize("text", ["", "tt|ttL", "Et|x|tL", "E(t|L", "Etm|tL", "E(t*9999|)*9999L"])
def test_other_text_is_no_layout(text):
    assert parse_layout(text) is None


def test_activations_in_flight_are_those_of_megatrons_schedule():
    rng = random.Random(0)
    for _ in range(200):
        stages, virtual, groups = rng.randint(2, 5), rng.randint(2, 4), rng.randint(1, 6)
        stage, sizes = rng.randrange(stages), [rng.randint(1, 9) for _ in range(stages * virtual)]
        own, order = sizes[stage::stages], [chunk for _, chunk in get_schedule_table(groups * stages, virtual, stages)]
        warmup, kept, most = 2 * (stages - stage - 1) + (virtual - 1) * stages, 0, 0
        for step, chunk in enumerate(order):
            most = max(most, kept := kept + own[chunk])
            kept -= own[-1 - order[step - warmup]] if step >= warmup else 0
        assert in_flight(ranges_of(sizes), stages, stage, groups * stages) == most / sum(own)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (megatron(vp=2), "only one stage"),
        (megatron(pp=2, vp=2), "A chunk would start at layer 1"),
        (megatron(pp=2, vp=4), "do not divide into 2 stages of 4"),
        (megatron(pp=2, layout="Ett"), "A layout is E"),
        (megatron(pp=2, layout="'Ett|tL'"), "It has 3 layers"),
        (megatron(pp=2, layout="'Ett|tt|L'"), "It has 3 chunks"),
        (megatron(pp=2, vp=2, layout="'Ett|ttL'"), "2 stages need 2 each"),
        (megatron(pp=2, layout="'Ett||tt|L'"), "Every stage needs a layer"),
        (megatron(pp=2, layout="'E|ttttL'"), "Every stage needs a layer"),
        (megatron(pp=2, first=2, layout="'Ett|ttL'"), "cannot be sized too"),
        (FSDP, "FSDP is for dense models"),
    ],
)
def test_a_refusal_comes_with_a_fix_that_works(overrides, cause):
    config = tiny("cluster.cpu_ranks=2", *overrides)
    with pytest.raises(RecipeError, match=cause) as error:
        make_plan(config)
    make_plan(config.changed(error.value.problems[0].fixes[0]))


@pytest.mark.parametrize("other", [megatron(pp=2), lora(), megatron(optimizer="{optimizer:majority_signsgd}")])
def test_fsdp_refuses_what_it_does_not_support(checkpoints, other):
    with pytest.raises(RecipeError, match=r"FSDP with .* is not implemented"):
        make_plan(tiny("cluster.cpu_ranks=2", *on_checkpoint(checkpoints["llama"]), *FSDP, *other))


def test_glm_5_2_interleaves_at_a_cost_in_activations_and_its_rehearsal_interleaves_too():
    plain = load_config("grpo-glm5.2-64n8g-megatron-6K-colocated", [])
    ends = megatron(first="null", num_layers_in_last_pipeline_stage="null", layout="'Et*6|(t*4|)*11(t*8|)*3t*4L'")
    config = load_config("grpo-glm5.2-64n8g-megatron-6K-colocated", ends)
    plan = make_plan(config, model=(model := read_model(plain.policy, True)))
    usual = make_plan(plain, model=model)
    assert plan.policy.stages[0] == (*range(6), *range(34, 38)) and "2 chunks a stage" in plan.policy.summary()
    ours, theirs = (estimate_memory(*own, GPUS["H100"]).stages[4] for own in ((config, plan), (plain, usual)))
    assert ours.phases["training"]["activations"] > theirs.phases["training"]["activations"]
    small = tiny()
    launches = [
        make_plan(small.changed(keys)).policy for keys in launch_keys(plan, make_plan(small).model.architecture, [])
    ]
    assert {(len(own.stages), own.virtual) for own in launches} == {(2, 2), (1, 1)}


def test_under_fsdp_a_rank_holds_about_18_bytes_for_each_of_its_share_of_the_parameters():
    config = load_config("grpo-olmo2-7b-1n8g-megatron", [*megatron(tp=1, pp=1), *FSDP])
    plan = make_plan(config, model=read_model(config.policy, True))
    parts = estimate_memory(config, plan, GPUS["H100"]).stages[0].phases["training"]
    share = plan.model.parameters / 8
    assert parts["weights"] + parts["optimizer"] == pytest.approx(14 * share, rel=0.01)
    assert 4 * share < parts["gradients"] < 4 * plan.model.parameters / 2
