"""Recipes that were written for NVIDIA's NeMo-RL."""

import shutil

import pytest

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.verdict import judge
from nemo_rl.config.paths import CONFIGS
from nemo_rl.config.recipe import load_recipe
from nemo_rl.config.tree import walk
from nemo_rl.errors import UserError
from nemo_rl.models.model import read_model
from nemo_rl.planning.hardware import GPUS
from nemo_rl.planning.plan import plan_problems
from tests.support.model_configs import config_file
from tests.support.recipes import TINY

DOCUMENTED_DEFAULTS = ("moe_router_dtype", "grad_reduce_in_fp32", "max_generation_failures")
DOCUMENTED_DEFAULTS += ("use_importance_sampling_correction", "empty_unused_memory_level", "checkpointing.enabled")


# The 23 recipes that do not pass, by the key of their first error. Those under None have a model that is not known.
FAILING = {
    "mtp_num_layers": """
        grpo-nemotron3-super-120BA12B-16n4g-megatron-qa-bf16-300step
        grpo-nemotron3-super-120BA12B-16n4g-megatron-qa-nvfp4-w4a16-real-300step
        grpo-nemotron3-super-120BA12B-16n8g-megatron grpo-nemotron3-super-120BA12B-8n4g-megatron""",
    None: """
        grpo-nemotron3-super-120BA12B-32n4g-async-1off grpo-nemotron3-super-120BA12B-32n4g
        grpo-nemotron3-super-120BA12B-32n8g-async-1off grpo-nano-v2-12b-1n4g-megatron grpo-nano-v2-12b-1n8g-megatron
        grpo-nanov3-30BA3B-2n8g-megatron-lora""",
    "quantization_ignored_layer_kws": "grpo-qwen3.5-9b-1n8g-megatron-fp8",
    "draft": "grpo-qwen3-1.7b-1n8g-megatron-eagle3 grpo-qwen3-1.7b-1n8g-megatron-eagle3-tq_mooncake",
    "enable_prefix_caching": """
        grpo-qwen3-30ba3b-10n8g-megatron-cp2-r3-async grpo-qwen3-30ba3b-10n8g-megatron-cp2-r3-async-single-controller
        grpo-qwen3-30ba3b-8n8g-megatron-cp2-r3 grpo-qwen3-30ba3b-8n8g-megatron-cp2-r3-tq_simple""",
    "expose_http_server": "mopd-qwen3-1.7b-3n8g-megatron-pack",
    "dataset_name": "dapo-deepseek-v3-64n8g.v2",
    "is_mx": """
        grpo-qwen3-235b-32n4g-async-1off-mxfp8-rollout grpo-qwen3-30ba3b-4n4g-async-1off-mxfp8-rollout
        grpo-qwen3-30ba3b-4n4g-mxfp8-rollout grpo-qwen3-32b-4n4g-mxfp8-rollout""",
}


@pytest.fixture
def theirs(shared_data, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HOME", "/lustre/cache")
    root = shared_data / "nemo_rl_recipes"
    return [root / line for line in (root / "grpo_megatron_vllm.txt").read_text().split()]


def results(found):
    """What was written for the keys that decide a result."""
    ignored = (*DOCUMENTED_DEFAULTS, "checkpoint_dir", "processor")
    config = found.recipe.config.model_dump(exclude={"logger": True, "policy": {"megatron_cfg": {"model_overrides"}}})
    return {key: own for key, own in walk(config) if not isinstance(own, dict | tuple) and not key.endswith(ignored)}


def problems_with_its_model(found, shared_data, folder):
    """None if the model's config is not known. The recipe is not loaded again, as that takes most of the time."""
    config = found.recipe.config
    if not (file := config_file(config.policy.model_name, shared_data, folder)):
        return None
    model = read_model(config.policy.model_copy(update={"model_name": str(file)}))
    return found.recipe.without_consequences(plan_problems(config, model))


@pytest.mark.slow
def test_each_gets_the_expected_verdict_in_its_checkout_and_in_ours(theirs, shared_data, tmp_path):
    home = theirs[0].parents[2]
    shutil.copytree(home, tmp_path, dirs_exist_ok=True)
    for parent in CONFIGS.glob("*.yaml"):
        shutil.copy(parent, tmp_path)
    failing, offline = {}, []
    for path in theirs:
        in_place, dropped_in = (Subject(str(own)).diagnose() for own in (path, tmp_path / path.relative_to(home)))
        mistakes = [error.key for error in in_place.errors if not error.cause.startswith("Refused: ")]
        assert mistakes in ([], ["policy.generation.vllm_kwargs.mamba_cache_mode"]), path  # this vLLM has dropped it
        assert {error.key for error in in_place.errors} == {error.key for error in dropped_in.errors}, path
        assert results(in_place) == results(dropped_in), path
        if (errors := in_place.errors or problems_with_its_model(in_place, shared_data, tmp_path)) != []:
            failing[path.stem] = errors and errors[0].key.rpartition(".")[2]
        offline += [path.stem] if in_place.plan and not in_place.errors else []
    assert failing == {name: key for key, names in FAILING.items() for name in names.split()}
    assert (len(theirs), len(failing), sum("glm5" in name for name in offline)) == (72, 23, 3)


def test_a_recipe_that_would_get_our_prompt_for_its_own_is_refused(tmp_path):
    (tmp_path / "examples" / "prompts").mkdir(parents=True)
    (tmp_path / "examples" / "prompts" / "cot.txt").write_text("Mine: {}")
    text = f"defaults: {TINY}\ndata: {{default: {{prompt_file: examples/prompts/cot.txt}}}}\n"
    (tmp_path / "examples" / "run.yaml").write_text(text)
    (error,) = judge(Subject(str(tmp_path / "examples" / "run.yaml")), GPUS["H100"]).diagnosis.errors
    assert error.verified == (f"data.default.prompt_file={tmp_path}/examples/prompts/cot.txt",)


@pytest.mark.parametrize(
    "override",
    [
        "policy.megatron_cfg.masked_softmax_fusion=true",
        "policy.megatron_cfg.converter_type=Qwen2ForCausalLM",
        "policy.megatron_cfg.model_overrides.tp_comm_overlap=true",
        "policy.megatron_cfg.moe_aux_loss_coeff=0.0",
        "policy.megatron_cfg.account_for_loss_in_pipeline_split=false",
        "policy.generation.sglang_cfg={a:1}",
        "policy.a_future_feature={enabled:false,size:3}",
        "policy.draft={enabled:false,model_name:'${no.such.key}'}",
        "data.train.download_dir=/tmp",
        "policy.generation.repetition_penalty=1.0",
        "env.code={num_workers:2,terminate_on_evaluation:true}",
    ],
)
def test_a_key_that_cannot_change_a_result_is_inert(override):
    recipe = load_recipe(TINY, [override])
    assert override.partition("=")[0] in recipe.inert


def test_a_section_that_is_switched_off_is_inert_whole():
    recipe = load_recipe(TINY, ["grpo.reward_shaping={enabled:false,overlong_buffer_length:null,novelty:2}"])
    assert len(recipe.inert) == 2


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("policy.megatron_cfg.moe_aux_loss_coeff=0.01", "Refused: the router has no auxiliary loss"),
        ("policy.megatron_cfg.model_overrides.num_layers=2", "Refused: Megatron's own layers"),
        ("policy.megatron_cfg.model_overrides.dsa_indexer_rope_interleaved=false", "Refused: the indexer"),
        ("policy.megatron_cfg.freeze_config.freeze_language_model=true", "Refused: freezing"),
        ("policy.megatron_cfg.model_overrides.qk_layernorm=false", "Refused: Megatron's own layers"),
        ("policy.generation.vllm_cfg.hf_overrides={norm_topk_prob:false}", "Refused: trainer and engine"),
        ("policy.pretrained_checkpoint={path:/x,strict:false}", "Refused: weights load"),
        ("policy.generation.backend=sglang", "Refused: other engines"),
        ("policy.precision=float16", "Refused: other precisions"),
        ("data.train.dataset_name=AIME2025", "Refused: other data sets"),
        ("checkpointing={enabled:true,ft_save_period:1}", "Refused: there is one series"),
        ("sft={val_period:1}", "trains grpo, and not sft"),
        ("policy.a_future_feature={enabled:true}", "unknown key"),
        ("policy.sequence_pakcing={enabled:false}", "Did you mean policy.sequence_packing?"),
        ("sequence_packing={enabled:false}", "It belongs at policy.sequence_packing"),
        ("checkpointing.enable=true", "Did you mean checkpointing.enabled?"),
        ("checkpointing={enabled:true,every:5}", "unknown key"),
    ],
)
def test_a_key_that_would_change_a_result_is_not(override, expected):
    with pytest.raises(UserError, match=expected):
        load_recipe(TINY, [override])


def test_nemo_rls_spellings_of_never_and_of_no_limit():
    overrides = [
        "grpo.val_period=-1",
        "data.max_input_seq_length=null",
        "policy.megatron_cfg.scheduler.lr_decay_iters=null",
    ]
    config = load_recipe(TINY, overrides).config
    assert (config.grpo.val_period, config.data.max_input_seq_length) == (0, config.policy.max_total_sequence_length)
    assert config.policy.megatron_cfg.scheduler.lr_decay_iters == config.grpo.max_num_steps
