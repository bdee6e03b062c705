"""The configs and checkpoints of Qwen3-Next, MiniMax-M2, Gemma 3, Nemotron-H and GLM-5.3-Flash."""

import json
from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from nemo_rl.checkpointing.quantised_export import in_fp8 as export_in_fp8
from nemo_rl.config import load_config
from nemo_rl.errors import UserError
from nemo_rl.generation.embedded.language_model import language_model
from nemo_rl.models.hf_config import HfConfig
from nemo_rl.models.locations import in_transformers
from nemo_rl.models.lora import Lora
from nemo_rl.models.model import describe
from nemo_rl.models.published import PUBLISHED
from nemo_rl.planning.exact import EXACT, exact_problems
from nemo_rl.planning.plan import make_plan
from nemo_rl.server.served_model import targets_of
from tests.support.models import FAMILIES, NIGHTLY_FAMILIES, read_tensors
from tests.support.quantised import CONFIGS, in_fp8, write
from tests.support.recipes import lora, tiny
from tests.unit.models.test_published_layouts import config_of, loaded

pytestmark = pytest.mark.nightly
# No published config.json of these is at hand. The first three have the sizes of transformers' defaults.
FULL_SIZE = {
    "zai-org/GLM-5.3-Flash": "glm5_next",
    "Qwen/Qwen3-Next-80B-A3B-Instruct": "qwen3_next",
    "MiniMaxAI/MiniMax-M2": "minimax_m2",
    "google/gemma-3-1b-it": None,
    "google/gemma-3-27b-it": None,
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": None,
}


def described(config, **overrides):
    return describe(HfConfig(config, overrides), "vllm", {})


@pytest.mark.parametrize("name", FULL_SIZE)
def test_at_full_size_the_tensors_and_their_count_are_transformers(name):
    model = described(PUBLISHED[name])
    config = {"model_type": FULL_SIZE[name]} if FULL_SIZE[name] else deepcopy(PUBLISHED[name])
    with torch.device("meta"):
        reference = language_model(type(model)(model.architecture, config, (), False), torch.bfloat16)
    places = (in_transformers(weight, model.architecture) for weight in model.served_outline)
    assert {own.name: own.shape for own in places} == {k: tuple(v.shape) for k, v in reference.state_dict().items()}
    assert model.parameters == sum(parameter.numel() for parameter in reference.parameters())
    assert described(model.hf_config) == model  # as a checkpoint stores it


def test_gemma3_with_a_vision_tower_and_its_first_config(checkpoints, tmp_path):
    plain = checkpoints["gemma3"]
    text = {k: v for k, v in NIGHTLY_FAMILIES["gemma3"].items() if k not in ("rope_parameters", "eos_token_id")}
    text |= {"rope_theta": 500.0, "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    tensors = {f"language_model.{name}": tensor for name, tensor in read_tensors(plain).items()}
    tensors |= {"vision_tower.a.weight": torch.ones(3), "multi_modal_projector.b": torch.ones(3)}
    write(tmp_path, {"model_type": "gemma3", "text_config": text, "eos_token_id": [1, 106]}, tensors)
    torch.testing.assert_close(loaded(tmp_path), loaded(plain), rtol=0, atol=0)
    nested, flat = described(config_of(tmp_path)), described(config_of(plain))
    assert nested.architecture == flat.architecture and nested.end_tokens == (1, 106)
    assert nested.hf_config["rope_parameters"] == AutoConfig.for_model(**deepcopy(text)).rope_parameters

    with torch.device("meta"):
        whole = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_of(tmp_path)))
    whole.get_submodule(nested.name_in_peft(module := "model.layers.0.mlp.up_proj"))
    assert nested.without_vision_tower().name_in_peft(module) == flat.name_in_peft(module) == module


@pytest.mark.parametrize("family", ["minimax-m2", "qwen3-next", "glm5.3-flash"])
def test_a_checkpoint_in_fp8_is_read_as_its_values(checkpoints, tmp_path, family):
    plain, stored, config = read_tensors(checkpoints[family]), {}, config_of(checkpoints[family])
    for name, tensor in plain.items():
        is_quantised = ".layers." in name and name.endswith(("_proj.weight", "qkvz.weight", "w1.weight", "w2.weight"))
        parts, plain[name] = in_fp8(tensor) if is_quantised else ({"": tensor}, tensor)
        stored |= {name + ending: part for ending, part in parts.items()}
    ours = loaded(write(tmp_path / "fp8", config | {"quantization_config": CONFIGS["fp8"]}, stored))
    torch.testing.assert_close(ours, loaded(write(tmp_path / "plain", config, plain)), rtol=0, atol=0)


def test_glm_flashs_mtp_layer_is_left_out_only_if_the_config_has_one(checkpoints, tmp_path):
    plain, config = checkpoints["glm5.3-flash"], config_of(checkpoints["glm5.3-flash"])
    tensors = read_tensors(plain) | {"model.language_model.layers.4.eh_proj.weight": torch.ones(3, 3)}
    with pytest.raises(UserError, match=r"holds .*eh_proj"):
        loaded(write(tmp_path, config, tensors))
    config["text_config"]["num_nextn_predict_layers"] = 1
    torch.testing.assert_close(loaded(write(tmp_path, config, tensors)), loaded(plain), rtol=0, atol=0)


def test_older_keys_are_read_as_transformers_reads_them():
    old = {
        "linear_attn_config": {"num_heads": 8, "head_dim": 32, "short_conv_kernel_size": 3, "gate_lower_bound": -2.0}
    }
    config = NIGHTLY_FAMILIES["glm5.3-flash"] | old
    theirs, ours = AutoConfig.for_model(**config), described(config).architecture.linear_attention
    names = ("num_heads", "head_dim", "conv_kernel_dim", "lower_bound")
    expected = tuple(getattr(theirs, f"linear_{name}") for name in names)
    assert (ours.value_heads, ours.key_dim, ours.kernel, ours.lowest_log_decay) == expected == (8, 32, 3, -2)

    config = NIGHTLY_FAMILIES["nemotron-h"]
    listed = {"hybrid_override_pattern": None, "layers_block_type": ["mamba", "mlp", "attention", "mamba"]}
    assert described(config | listed).architecture == described(config).architecture
    cut = described({k: v for k, v in config.items() if k != "num_hidden_layers"}, num_hidden_layers=3)
    assert cut.cut_short and AutoConfig.for_model(**cut.hf_config).hybrid_override_pattern == "M-*"


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"rope_parameters": {"rope_type": "linear"}}),
        ("minimax-m2", {"attn_type_list": [1, 0, 1, 1]}),
        ("minimax-m2", {"use_routing_bias": False}),
        ("nemotron-h", {"time_step_limit": [0.1, 1.0]}),
        ("nemotron-h", {"mlp_hidden_act": "silu"}),
        ("nemotron-h", {"intermediate_size": [96, 48]}),
        ("nemotron3", {"n_shared_experts": 2}),
        ("glm5.3-flash", {"indexer_types": ["full", "full", "full", "shared"]}),
        ("glm5.3-flash", {"linear_lower_bound": None}),
        ("glm5.3-flash", {"index_kpool": 3}),
        ("glm5.3-flash", {"index_kpool_always_select_tail": False}),
        ("qwen3-next", {"mlp_only_layers": [0]}),
    ],
)
def test_what_is_not_implemented_is_refused(family, change):
    with pytest.raises(UserError, match="shares another" if "indexer_types" in change else next(iter(change))):
        described(NIGHTLY_FAMILIES[family] | change)


@pytest.mark.parametrize("overrides", [["policy.indexer_replay.enabled=true"], lora(target_modules="indexer.wk")])
def test_an_indexer_of_pools_is_neither_replayed_nor_trained(tmp_path, overrides):
    (tmp_path / "config.json").write_text(json.dumps(NIGHTLY_FAMILIES["glm5.3-flash"]))
    with pytest.raises(UserError, match="pools of keys"):
        make_plan(tiny(f"policy.model_name={tmp_path}/config.json", *overrides))


def test_vllm_quantises_none_of_glm_flashs_fused_attention():
    from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

    model = described(NIGHTLY_FAMILIES["glm5.3-flash"])
    kept = export_in_fp8(model).hf_config(model.table)["modules_to_not_convert"]
    fused = [
        "0.self_attn.in_proj_qkvbfg_a",
        "1.self_attn.indexer.wk_weights_proj",
        "0.mlp.gate_up_proj",
        "1.mlp.experts",
    ]
    assert [is_layer_skipped(f"model.layers.{name}", kept) for name in fused] == [True, True, False, False]


def test_the_servers_flags_divide_nemotrons_mixers_between_them():
    model = described(NIGHTLY_FAMILIES["nemotron3"])
    adapter = Lora(
        4, 4, False, frozenset(w.module for w in model.served_outline if w.is_projection and w.layer is not None)
    )
    for flag, block in (("train_attn", "self_attn."), ("train_mlp", "mlp.")):
        expected = {w.module for w in model.served_outline if w.is_projection and w.parameter.startswith(block)}
        assert targets_of(adapter, flag) == expected


@pytest.mark.vllm
def test_vllm_reads_glm_flashs_flat_config_as_a_hybrid_text_model(tmp_path):
    from vllm.config import ModelConfig

    (tmp_path / "config.json").write_text(json.dumps(described(PUBLISHED["zai-org/GLM-5.3-Flash"]).hf_config))
    config = ModelConfig(model=str(tmp_path), skip_tokenizer_init=True, dtype="bfloat16", max_model_len=4096)
    assert config.is_hybrid and config.is_deepseek_mla and not config.is_multimodal_model
    text = config.hf_text_config
    assert (text.mhc, text.mla_use_nope, text.topk_method, text.scoring_func) == (True, True, "noaux_tc", "sigmoid")


@pytest.mark.parametrize("family", [*NIGHTLY_FAMILIES, "llama"])
def test_exact_mode_refuses_them_and_linear_rope(family):
    linear = FAMILIES["llama"] | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}
    config = load_config("grpo-qwen3-30b-a3b-2n8g-megatron").changed({EXACT: True})
    (problem,) = exact_problems(config, described(NIGHTLY_FAMILIES.get(family, linear)))
    assert problem.key == EXACT and ("linearly" in problem.cause) == (family == "llama")
