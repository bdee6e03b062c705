import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from nemo_rl.errors import UserError
from nemo_rl.models.hf_config import HfConfig
from nemo_rl.models.locations import in_transformers
from nemo_rl.models.model import describe, read_model
from nemo_rl.models.published import PUBLISHED
from nemo_rl.models.stored import find_tensors
from tests.support.model_configs import BY_HEART
from tests.support.models import FAMILIES, read_tensors
from tests.support.recipes import on_checkpoint, tiny


def model_of(folder, *overrides):
    return read_model(tiny(*on_checkpoint(folder), *overrides).policy)


REAL_CONFIGS = """
Qwen--Qwen2.5-1.5B Qwen--Qwen3-30B-A3B Qwen--Qwen3.5-35B-A3B deepseek-ai--DeepSeek-V3 deepseek-ai--DeepSeek-V3.2
moonshotai--Kimi-K2-Instruct moonshotai--Kimi-K2.5 openai--gpt-oss-20b zai-org--GLM-5 zai-org--GLM-5.1 zai-org--GLM-5.2
zai-org--GLM-5.2-FP8
"""


@pytest.mark.parametrize("name", REAL_CONFIGS.split())
def test_a_published_model_has_transformers_names_and_shapes(shared_data, name):
    stored = json.loads((shared_data / "model_configs" / f"{name}.json").read_text())
    model, text = describe(HfConfig(stored, {}), "vllm", {}), stored.get("text_config", stored)
    text = text | {"model_type": text["model_type"].replace("kimi_k2", "deepseek_v3"), "auto_map": {}}
    with torch.device("meta"):
        reference = AutoModelForCausalLM.from_config(AutoConfig.for_model(**text))
    places = (in_transformers(weight, model.architecture) for weight in model.served_outline)
    assert {own.name: own.shape for own in places} == {k: tuple(v.shape) for k, v in reference.state_dict().items()}
    assert model.parameters == reference.num_parameters()
    assert describe(HfConfig(model.hf_config, {}), "vllm", {}) == model  # as a checkpoint stores it
    remembered = describe(HfConfig(PUBLISHED[name.replace("--", "/").removesuffix("-FP8")], {}), "vllm", {})
    assert (remembered.architecture, remembered.end_tokens) == (model.architecture, model.end_tokens)


def test_the_configs_that_are_known_by_heart_have_the_published_sizes():
    counts = BY_HEART | {
        "allenai/OLMo-2-1124-7B-Instruct": (7_298_617_344, PUBLISHED["allenai/OLMo-2-1124-7B-Instruct"]),
        "Moonlight, less routers' biases and frequencies": (
            15_960_111_936 - (26 + 27) * 64,
            PUBLISHED["moonshotai/Moonlight-16B-A3B-Instruct"],
        ),
    }
    ours = {name: describe(HfConfig(config, {}), "vllm", {}).parameters for name, (_, config) in counts.items()}
    assert ours == {name: count for name, (count, _) in counts.items()}


def test_the_remembered_glm_flash_is_transformers_default_for_the_family():
    with torch.device("meta"):
        reference = AutoModelForCausalLM.from_config(AutoConfig.for_model("glm4_moe_lite"))
    assert (
        describe(HfConfig(PUBLISHED["zai-org/GLM-4.7-Flash"], {}), "vllm", {}).parameters == reference.num_parameters()
    )


def test_index_sharing_follows_from_the_frequency_too(shared_data):
    stored = json.loads((shared_data / "model_configs" / "zai-org--GLM-5.2.json").read_text())
    listed, derived = (describe(HfConfig(stored | change, {}), "vllm", {}) for change in ({}, {"indexer_types": None}))
    assert listed.architecture == derived.architecture and len(listed.architecture.indexer.layers - {78}) == 21
    assert listed.end_tokens == (154820, 154827, 154829)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_table_has_every_stored_tensor(checkpoints, family):
    folder = checkpoints[family]
    assert find_tensors(str(folder), model_of(folder)).keys() == read_tensors(folder).keys()


def test_the_engine_is_told_what_it_would_default_differently():
    config = read_model(tiny().policy).hf_config
    assert config["indexer_rope_interleave"] and (config["topk_method"], config["scoring_func"]) == (
        "noaux_tc",
        "sigmoid",
    )


def test_the_latent_norms_match_the_engine_in_use():
    epsilons = (read_model(tiny(f"policy.generation.backend={name}").policy) for name in ("transformers", "vllm"))
    assert [model.architecture.attention.norm_eps for model in epsilons] == [1e-6, 1e-5]


def test_yarn_replaces_another_scaling_and_sets_the_context(checkpoints):
    yarn = "{rope_type:yarn,factor:2,original_max_position_embeddings:100}"
    model = model_of(checkpoints["llama"], f"+policy.hf_config_overrides.rope_scaling={yarn}").architecture
    assert (model.context, model.rope.theta, model.rope.scaling.factor) == (200, 500, 2)
    longer = model_of(checkpoints["deepseek-v3"], "+policy.hf_config_overrides.rope_scaling.factor=16").architecture
    assert (longer.context, longer.rope.scaling.original_context) == (1024, 64)


def test_overrides_reach_the_trainer_and_the_engine(checkpoints):
    folder = checkpoints["glm5.2"]
    model = model_of(
        folder, "+policy.hf_config_overrides={num_hidden_layers:2,num_nextn_predict_layers:0,rope_theta:77}"
    )
    assert model.architecture.rope.theta == model.hf_config["rope_parameters"]["rope_theta"] == 77
    assert model.hf_config["indexer_types"] == ["full", "shared"]
    assert find_tensors(str(folder), model).keys() == {weight.name for weight in model.weights}


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("index_top_k:4", "Did you mean index_topk"),
        ("hidden_size:0", "whole number"),
        ("model_type:gpt2", "not implemented, only llama"),
        ("hidden_act:gelu", "only silu"),
        ("indexer_rope_interleave:false", "only True"),
        ("rope_scaling:{rope_type:yarn}", "RoPE"),
        ("rope_scaling:{rope_type:llama3}", "llama3 with rope_theta, factor"),
        ("rope_scaling:linear", "a mapping"),
        ("rope_parameters:{rope_thetta:5}", "rope_thetta"),
        ("rope_theta:abc", "positive number"),
        ("qk_rope_head_dim:7", "pairs"),
        ("eos_token_id:abc", "token's number"),
        ("indexer_types:[shared,full,full,full]", "first layer"),
        ("quantization_config:{quant_method:awq}", "quantised"),
    ],
)
def test_what_is_not_implemented_is_refused(override, expected):
    with pytest.raises(UserError, match=expected):
        read_model(tiny(f"+policy.hf_config_overrides={{{override}}}").policy)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks lm_head.weight"),
        (lambda tensors: tensors.update({"model.extra": torch.ones(1)}), "holds model.extra"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"model.norm.weight as \(3,\)"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(64, dtype=torch.int8)}), "stored as I8"),
    ],
)
def test_a_checkpoint_that_differs_from_the_table_is_refused(checkpoints, tmp_path, change, expected):
    shutil.copy(checkpoints["llama"] / "config.json", tmp_path)
    tensors = read_tensors(checkpoints["llama"])
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=expected):
        find_tensors(str(tmp_path), model_of(tmp_path))


def test_missing_or_cut_off_weights_are_refused(checkpoints, tmp_path):
    shutil.copy(checkpoints["llama"] / "config.json", tmp_path)
    with pytest.raises(UserError, match="random_init"):
        find_tensors(str(tmp_path), model_of(tmp_path))
    (tmp_path / "model.safetensors").write_bytes(next(checkpoints["llama"].glob("*.safetensors")).read_bytes()[:-9])
    with pytest.raises(UserError, match="cannot be read"):
        find_tensors(str(tmp_path), model_of(tmp_path))
