import pytest

from nemo_rl.config import load_config
from nemo_rl.errors import UserError
from nemo_rl.models.lora import kind_of
from nemo_rl.models.model import read_model
from nemo_rl.refit.weight_sets import WeightSet, weight_sets_of
from tests.support.recipes import TINY, lora

LATENT = {f"self_attn.{name}" for name in ("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj", "o_proj")}


def mlps(*names, of=("mlp", "mlp.shared_experts", "mlp.experts")):
    return {f"{module}.{name}_proj" for module in of for name in names}


def model_with(recipe=TINY, **settings):
    return read_model(load_config(recipe, lora(**settings)).policy, use_published_sizes=True)


DEFAULT = LATENT | mlps("gate", "up", "down") - {"mlp.experts.down_proj"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, DEFAULT),
        ({"target_modules": "all-linear"}, DEFAULT),
        ({"target_modules": "[all-linear,output_layer]", "exclude_modules": "'mlp.*'"}, LATENT | {"lm_head"}),
        ({"target_modules": "[linear_q_down_proj,linear_kv_up_proj]"}, {"self_attn.q_a_proj", "self_attn.kv_b_proj"}),
        ({"target_modules": "linear_fc1"}, mlps("gate", "up")),
        ({"target_modules": "gate_up_proj"}, mlps("gate", "up")),
        ({"target_modules": "down_proj"}, mlps("down")),
        ({"target_modules": "'experts.*.down_proj'"}, {"mlp.experts.down_proj"}),
        ({"target_modules": "'*.mlp.experts.linear_fc2'"}, {"mlp.experts.down_proj"}),
        ({"target_modules": "'self_attn.*'"}, LATENT),
        ({"target_modules": "'indexer.*'"}, {f"self_attn.indexer.{name}" for name in ("wq_b", "wk", "weights_proj")}),
        ({"target_modules": "linear_wk"}, {"self_attn.indexer.wk"}),
        ({"target_modules": "'layers.0.*'"}, LATENT | mlps("gate", "up", "down", of=["mlp"])),
    ],
)
def test_names_choose_targets(settings, expected):
    assert set(map(kind_of, model_with(**settings).lora.targets)) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"target_modules": "[o_proj,q_b_prj]"}, "q_b_prj matches no module(.|\n)*Did you mean q_b_proj"),
        ({"target_modules": "linear_qkv"}, "linear_qkv matches no module"),
        ({"target_modules": "embed_tokens"}, "matches no module"),
        ({"target_modules": "mlp.gate"}, "matches no module"),
        ({"target_modules": "experts.2.down_proj"}, "matches no module"),
        ({"target_modules": "up_proj"}, "only together"),
        ({"exclude_modules": "lm_head"}, "lm_head matches no target"),
        ({"exclude_modules": "'*'"}, "leaves no target"),
        ({"merged_modules": "q_proj"}, "q_proj matches no target"),
    ],
)
def test_a_name_that_would_do_nothing_is_refused(settings, expected):
    with pytest.raises(UserError, match=expected):
        model_with(**settings)


def test_what_an_engine_fuses_is_merged_whole():
    model = model_with("grpo_math_1B", target_modules="[q_proj,o_proj]", merged_modules="layers.3.self_attn.q_proj")
    merged = {weight.name for weight in weight_sets_of(model, False)[WeightSet.ADAPTER] if ".lora_" not in weight.name}
    assert merged == {f"model.layers.3.self_attn.{part}_proj.{kind}" for part in "qkv" for kind in ("weight", "bias")}


@pytest.mark.parametrize("recipe", ["grpo-glm5.2-mini-1n1g-megatron-lora", "grpo-glm5.2-8n8g-megatron-lora"])
def test_an_adapters_refit_is_a_small_part_of_a_whole_one(recipe):
    weight_sets = weight_sets_of(model_with(recipe), drafts=False)
    sizes = {weight_set: sum(weight.size for weight in weights) for weight_set, weights in weight_sets.items()}
    assert sizes[WeightSet.ADAPTER] < 0.05 * sizes[WeightSet.MODEL]
