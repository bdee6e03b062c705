import pytest

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.rehearsal.miniature import shrink
from nemo_rl.config import load_config
from nemo_rl.models.model import read_model
from nemo_rl.planning.exact import EXACT, exact_problems
from tests.support.recipes import FLAGSHIP

SMOLLM2, AIR = "grpo-smollm2-135m-1n1g-megatron", "grpo-glm4.5-air-4n8g-megatron"
GENERATION, MEGATRON = "policy.generation", "policy.megatron_cfg"
ON, SIZES = f"{EXACT}=true", "+policy.hf_config_overrides"


def problems(recipe, *overrides):
    config = load_config(recipe, [ON, *overrides])
    return list(exact_problems(config, read_model(config.policy, use_published_sizes=True)))


@pytest.mark.parametrize(
    ("recipe", "overrides", "operation"),
    [
        (FLAGSHIP, [], "sparse attention"),
        ("grpo-moonlight-16b-1n8g-megatron", [], "latent attention"),
        ("grpo-qwen3.5-35b-a3b-2n8g-megatron", [], "Gated DeltaNet"),
        ("grpo-gptoss-20b-1n8g-megatron-lora", [], "attention sinks"),
        ("grpo-olmo2-7b-1n8g-megatron", [], "norms after each block"),
        (SMOLLM2, [f"{SIZES}.vocab_size=49160"], "log-softmax"),
        (AIR, [f"{SIZES}.n_routed_experts=256"], "sigmoid router"),
        (AIR, [f"{SIZES}.norm_topk_prob=false"], "sigmoid router"),
        (SMOLLM2, ["cluster.gpus_per_node=0"], "vLLM and a GPU"),
        (SMOLLM2, [f"{GENERATION}.backend=transformers"], "vLLM and a GPU"),
    ],
)
def test_a_model_or_machine_is_refused_by_its_operation(recipe, overrides, operation):
    (problem,) = problems(recipe, *overrides)
    assert problem.key == EXACT and operation in problem.cause


@pytest.mark.parametrize("recipe", [AIR, "grpo-qwen3-30b-a3b-2n8g-megatron", "grpo-qwen2.5-1.5b-2n8g-megatron-yarn"])
def test_the_other_families_are_accepted(recipe):
    assert EXACT not in [problem.key for problem in problems(recipe)]


@pytest.mark.parametrize(
    ("key", "value", "operation"),
    [
        ("policy.precision", "float32", "bfloat16"),
        (f"{GENERATION}.vllm_cfg.precision", "fp8", "matrix products"),
        (f"{GENERATION}.vllm_cfg.kv_cache_dtype", "fp8", "keys and values"),
        (f"{GENERATION}.vllm_cfg.tensor_parallel_size", 3, "partial sums"),
        (f"{MEGATRON}.tensor_model_parallel_size", 3, "partial sums"),
        (f"{MEGATRON}.peft.enabled", "true", "LoRA"),
        (f"{MEGATRON}.fp8_cfg.enabled", "true", "FP8"),
        (f"{GENERATION}.guard.max_logprob_error", 0.1, "no difference"),
        ("grpo.async_grpo.enabled", "true", "stale"),
        (f"{GENERATION}.vllm_kwargs.speculative_config", "{method:mtp}", "speculative"),
        (f"{GENERATION}.vllm_kwargs.attention_backend", "FLASH_ATTN", "kernels"),
        (f"{GENERATION}.vllm_cfg.env_vars.VLLM_BATCH_INVARIANT", "'0'", "kernels"),
    ],
)
def test_a_setting_is_refused_by_its_operation(key, value, operation):
    (problem,) = problems(SMOLLM2, f"{GENERATION}.colocated.enabled=false", f"++{key}={value}")
    assert problem.key == key and operation in problem.cause


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ("generation:{top_p:0.9,top_k:512}", []),
        ("generation:{top_k:513}", ["policy.sampling_replay.max_kept_tokens"]),
        ("generation:{top_p:0.9}", ["policy.sampling_replay.max_kept_tokens"]),
        ("generation:{top_p:0.9},sampling_replay:{max_kept_tokens:49152}", []),
        ("generation:{top_k:5},sampling_replay:{enabled:false}", ["policy.sampling_replay.enabled"]),
    ],
)
def test_top_k_and_top_p_need_every_kept_set(settings, keys):
    assert [problem.key for problem in problems(SMOLLM2, f"policy={{{settings}}}")] == keys


def test_check_refuses():
    assert not Subject(SMOLLM2, [ON]).diagnose().errors
    assert EXACT in [error.key for error in Subject(FLAGSHIP, [ON]).diagnose().errors]


@pytest.mark.parametrize("on_gpus", [False, True])
def test_a_rehearsal_is_exact_only_on_gpus(tmp_path, on_gpus):
    found = Subject(SMOLLM2, [ON]).diagnose()
    small = found.recipe.config.changed(shrink(found.recipe.config, found.plan, tmp_path, True, on_gpus).changes)
    assert small.policy.generation.exact == on_gpus and not list(exact_problems(small, read_model(small.policy)))
