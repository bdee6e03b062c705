import json
import math
import os
import random
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml

from nemo_rl.checking.data import check_data
from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.fixes import with_fixes
from nemo_rl.checking.resources import checkpoint_bytes
from nemo_rl.checking.suggestions import Search
from nemo_rl.checking.text import paragraphs
from nemo_rl.checking.verdict import judge
from nemo_rl.checkpointing.store import find_checkpoint
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.config import load_config
from nemo_rl.config.paths import CONFIGS
from nemo_rl.config.recipe import load_recipe
from nemo_rl.config.resolved import as_yaml, sources
from nemo_rl.errors import UserError
from nemo_rl.planning.hardware import GIB, GPUS, gpu_named
from tests.support.recipes import FLAGSHIP, FP8, REPLAY, ROOT, TINY, lora, megatron, tiny

GLM_52 = "grpo-glm5.2-64n8g-megatron-6K-colocated"
TILELANG = megatron(sparse_attention_kernel="tilelang")
VLLM, KWARGS = "policy.generation.vllm_cfg", "policy.generation.vllm_kwargs"


def verdict_on(recipe, *overrides, gpu="H100", **options):
    return judge(Subject(str(recipe), overrides), GPUS[gpu], **options)


def errors_of(recipe, *overrides):
    return Subject(str(recipe), overrides).diagnose().errors


def warned(verdict):
    return " ".join(warning.cause for warning in verdict.warnings)


def run_check(*arguments):
    """Also requires that torch is never imported."""
    code = "import sys, atexit, os, nemo_rl.cli.main as m\n"
    code += "atexit.register(lambda: sys.modules.get('torch') and os._exit(99)); m.main()"
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run([sys.executable, "-c", code, "check", *arguments], capture_output=True, env=environment)
    assert b"Traceback" not in result.stderr
    return result.returncode, result.stdout.decode()


def test_the_flagship_passes_offline():
    status, output = run_check("--config", FLAGSHIP, "--json")
    report = json.loads(output)
    assert (status, report["ok"], report["errors"], report["parameters"]) == (0, True, [], 743_911_199_232)
    assert "sparse attention is never used" in str(report["warnings"])
    assert report["resources"]["disk"]["checkpoint"] == pytest.approx(10.4e12, rel=0.01)


def test_an_unreadable_file_still_gives_json(tmp_path):
    (tmp_path / "loop.yaml").write_text("defaults: loop.yaml")
    status, output = run_check("--config", tmp_path / "loop.yaml", "--json")
    assert status == 2 and "inherit from each other" in json.loads(output)["errors"][0]["cause"]


NEED_H200S = """
dapo-glm5.1-8n8g-megatron-lora dapo-glm5.2-16n8g-megatron-lora-cp dapo-glm5.2-8n8g-megatron-lora
dapo-glm5.2-8n8g-megatron-lora-fp8 grpo-glm5.1-8n8g-megatron-lora grpo-glm5.2-8n8g-megatron-lora
grpo-glm5.2-8n8g-megatron-lora-calculator ppo-glm5.2-8n8g-megatron-lora grpo-glm5.2-8n8g-megatron-lora-agent
grpo-glm5.2-1n8g-megatron-qlora grpo-glm5.3-8n8g-megatron-lora
"""
NEVER_SPARSE = "policy.max_total_sequence_length"
WARNINGS = {
    FLAGSHIP: ["grpo.num_prompts_per_step", NEVER_SPARSE],
    "grpo-glm5.1-8n8g-megatron-lora": [NEVER_SPARSE],
    "grpo-glm5.2-8n8g-megatron-lora": [NEVER_SPARSE],
    "grpo-glm5.2-1n8g-megatron-qlora": [NEVER_SPARSE],
    "grpo-glm5.3-8n8g-megatron-lora": [NEVER_SPARSE],
    "ppo-glm5.2-8n8g-megatron-lora": [NEVER_SPARSE],
    "distillation-glm5.2-tiny-1n0g-megatron": ["on_policy_distillation.teacher_overrides.untrained.random_init"],
    "grpo-glm5.2-tiny-1n0g-megatron-rm": ["env.reward_model.random_init"],
}


@pytest.mark.parametrize("path", sorted(CONFIGS.rglob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_recipe_passes_and_fits_its_gpu(path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=10**15))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=16 * GIB))
    needs_h200s = path.stem in NEED_H200S.split()
    verdict = verdict_on(path, gpu="H200" if needs_h200s else "H100")
    assert verdict.ok and not verdict.skipped and list(paragraphs(verdict))[-1].startswith("Passed")
    assert [warning.key for warning in verdict.warnings] == WARNINGS.get(path.stem, [])
    if verdict.diagnosis.plan.on_gpus:
        assert (verdict.resources.memory.peak > GPUS["H100"].memory) == needs_h200s == ("H200s" in path.read_text())


def test_mistakes_of_every_kind_come_at_once_and_each_fix_mends_its_own():
    mistakes = {
        "grpo.max_num_step": "grpo.max_num_step=3",
        "loss_fn.reference_policy_kl_type": "loss_fn.reference_policy_kl_type=K3",
        "policy.train_global_batch_size": "policy.train_global_batch_size=100",
        "policy.megatron_cfg.distributed_data_parallel_config.use_custom_fsdp": "policy.megatron_cfg.distributed_data_parallel_config.use_custom_fsdp=true",  # noqa: E501
        "policy.megatron_cfg.expert_model_parallel_size": "policy.megatron_cfg.expert_model_parallel_size=128",
        "policy.megatron_cfg.num_layers_in_first_pipeline_stage": "policy.megatron_cfg={num_layers_in_first_pipeline_stage:9,num_layers_in_last_pipeline_stage:9}",  # noqa: E501
        f"{VLLM}.expert_parallel_size": f"{VLLM}.expert_parallel_size=48",
        "policy.generation.vllm_kwargs.max_num_seq": "+policy.generation.vllm_kwargs.max_num_seq=8",
    }
    verdict = verdict_on(GLM_52, *mistakes.values())
    assert {error.key for error in verdict.diagnosis.errors} == mistakes.keys()
    for error in verdict.diagnosis.errors:
        assert error.verified and errors_of(GLM_52, mistakes[error.key], *error.verified) == []
    pasted = shlex.split(list(paragraphs(verdict))[-2].splitlines()[1])
    mended = load_config(GLM_52, [*mistakes.values(), *pasted])
    assert errors_of(GLM_52, *mistakes.values(), *pasted) == []
    assert (mended.grpo.max_num_steps, mended.policy.generation.vllm_kwargs) == (3, {"max_num_seqs": 8})


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        (FLAGSHIP, megatron(tp=3), "does not divide"),
        (FLAGSHIP, megatron(tp=16), "within a node"),
        (TINY, TILELANG, "need GPUs and bfloat16"),
        ("grpo_math_1B", TILELANG, "has no sparse attention"),
        (FLAGSHIP, [*TILELANG, "+policy.hf_config_overrides.index_topk=2000"], "that 64 divides"),
        (FLAGSHIP, TILELANG + megatron(deterministic_mode="true"), "no order for their sums"),
        (FLAGSHIP, TILELANG + megatron(reference_kernels="[attention]"), "in the same place"),
        (FLAGSHIP, megatron(pp=1), "only one stage"),
        (FLAGSHIP, megatron(mtp_num_layers=1), "a weight for its loss"),
        (TINY, [f"{VLLM}.precision=fp8", "loss_fn.use_importance_sampling_correction=false"], "has to be corrected"),
        (FLAGSHIP, [f"{VLLM}.kv_cache_dtype=fp8", "loss_fn.use_importance_sampling_correction=false"], "corrected"),
        (TINY, [*FP8, f"{VLLM}.quantization_ignored_layer_kws=[o_prj]"], "No tensor's name holds o_prj"),
        (TINY, [*FP8, f"{VLLM}.num_last_layers_in_bf16=4"], "Every matrix is kept out"),
        (TINY, [*FP8, f"+{VLLM}.is_mx=true"], "other formats"),
        (TINY, lora(target_modules="[o_proj,q_b_prj]"), "matches no module"),
        (TINY, lora(dropout=0.1), "Refused: dropout"),
        (TINY, lora() + megatron(mtp_num_layers=1, mtp_loss_scaling_factor=0.1), "adapting the MTP layer"),
        (TINY, ["grpo.rollout_dumps.generate_only=true"], "would go nowhere"),
        ("grpo_math_1B", REPLAY, "has no experts"),
        (FLAGSHIP, [*REPLAY, f"{VLLM}.enable_prefix_caching=false"], "cannot return the routed"),
        (FLAGSHIP, [*REPLAY, f"{VLLM}.pipeline_parallel_size=2"], "cannot return the routed"),
        (FLAGSHIP, [*REPLAY, f"+{KWARGS}.decode_context_parallel_size=2"], "cannot return the routed"),
        (FLAGSHIP, [f"+{KWARGS}.speculative_config={{method:ngram}}"], "Refused: drafts other than"),
        (FLAGSHIP, [f"+{KWARGS}.enable_lora=true"], "refits depend on"),
        (FLAGSHIP, [f"+{KWARGS}.master_port=1234"], "refits depend on"),
        (FLAGSHIP, [*REPLAY, f"+{KWARGS}.enable_return_routed_experts=false"], "router_replay.enabled needs this"),
        ("grpo_math_1B", [*lora(), f"+{KWARGS}.enable_lora=false"], "peft.enabled needs this"),
        (FLAGSHIP, lora(), "divide their tokens"),
        (FLAGSHIP, [f"+{KWARGS}.fully_sharded_loras=true"], "refits depend on"),
        (FLAGSHIP, [*lora(), f"+{KWARGS}.all2all_backend=deepep_low_latency"], "adapts parallel experts only"),
        ("grpo_math_1B", [f"+{KWARGS}.speculative_config={{method:mtp,num_speculative_tokens:1}}"], "the model has 0"),
        (FLAGSHIP, [f"{VLLM}.precision=fp8"], "2,048 rows over 32 ranks"),
        (FLAGSHIP, [f"{VLLM}.tensor_parallel_size=128"], "64 heads"),
        (FLAGSHIP, ["policy.generation.colocated.enabled=false", "cluster.num_nodes=128"], "not colocated"),
        (FLAGSHIP, ["+policy.hf_config_overrides.index_top_k=64"], "unknown key for this model"),
        (FLAGSHIP, ["+policy.generation.vllm_kwargs.enforce_eager=false"], "refits depend"),
        (FLAGSHIP, ["policy.max_total_sequence_length=999999"], "context is 202752"),
        (FLAGSHIP, ["loss_fn.sequence_level_importance_ratios=true"], "GSPO"),
        (FLAGSHIP, ["ratio_clip_max=0.3"], "unknown key"),
        (TINY, ["cluster.cpu_ranks=4", *megatron(pp=4)], "must start on a layer"),
        (TINY, ["policy.max_grad_norm=big"], "valid number"),
        (TINY, ["grpo.max_num_steps=1" + "0" * 400], "too large"),
        ("grpo-qwen3.5-9b-1n8g-megatron", ["policy.precision=float32"], "DeltaNet has no float32"),
        (FLAGSHIP, ["policy.generation.temperature=2.5"], "2 or below"),
        (FLAGSHIP, ["policy.generation.stop_strings=[a,b,c,d,e]"], "at most 4"),
        ("grpo-gptoss-20b-1n8g-megatron-lora", [f"{VLLM}.precision=fp8"], "no FP8 in blocks for gpt-oss"),
        ("grpo_math_1B", ["cluster.gpus_per_node=3", *megatron(tp=3)], "2 key-value heads"),
    ],
)
@pytest.mark.slow
def test_a_mistake_is_found_and_mended(recipe, overrides, expected):
    verdict = verdict_on(recipe, *overrides)
    assert expected in " ".join(error.cause for error in verdict.diagnosis.errors)
    assert verdict.fix_for_all and errors_of(recipe, *overrides, *verdict.fix_for_all) == []


def test_no_fix_changes_the_model_or_the_data(tmp_path):
    (other := tmp_path / "config.json").write_text('{"model_type": "rwkv"}')
    verdict = verdict_on(FLAGSHIP, f"policy.model_name={other}", "data.train.dataset_name=Mine")
    assert [(error.cause[:8], error.verified) for error in verdict.diagnosis.errors] == [("Refused:", ())] * 2


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["grpo.rollout_dumps={read_dir:a,write_dir:./a}"], "reads its rollouts from there"),
        (lora(restore_from="./nowhere"), "There is no folder"),
        (["grpo.rollout_dumps.read_dir=nowhere"], "There is no folder"),
        (["logger.log_dir='~nobody-at-all/x'"], "needs a user"),
        ([f"logger.log_dir='{__file__}/x'"], "is a file"),
        (["checkpointing={enabled:true,checkpoint_dir:''}"], "It is empty"),
        (["data.train.input_key=question"], "no meaning for"),
        (["data.train.max_samples=-1"], "greater than 0"),
        (["env.letters.math_verify_impl=dapo_math_verify"], "replaces it"),
    ],
)
def test_no_fix_drops_a_folder_or_a_choice_about_the_data(overrides, expected):
    errors = verdict_on(TINY, *overrides).diagnosis.errors
    assert expected in str([error.cause for error in errors]) and not any(error.verified for error in errors)


def test_following_verified_fixes_leaves_fewer_errors_each_time():
    mistakes = ["grpo.sed=1", "policy.generation.max_new_tokens=99", "policy.max_total_sequence_length=3"]
    mistakes += ["policy.train_global_batch_size=100", "grpo.num_generations_per_prompt=1", "grpo.batch_multiplier=2"]
    mistakes += ["loss_fn={use_cispo:true,token_level_loss:false}", "loss_fn.sequence_level_importance_ratios=true"]
    mistakes += ["grpo.async_grpo.enabled=true", "grpo.reward_shaping.enabled=true", *megatron(**{"peft.dim": 4})]
    draw, followed = random.Random(0), 0
    for _ in range(4):
        overrides, before = draw.sample(mistakes, 3), math.inf
        while errors := with_fixes(subject := Subject(TINY, overrides), subject.diagnose()).errors:
            assert len(errors) < before, overrides
            if not (fixes := [error.verified for error in errors if error.verified]):
                break
            overrides, before, followed = [*overrides, *draw.choice(fixes)], len(errors), followed + 1
    assert followed > 5


def test_a_fix_shows_the_recipes_own_value_and_removes_no_section():
    (error,) = verdict_on(FLAGSHIP, *megatron(**{"optimizer.lr": "1e-6x"})).diagnosis.errors
    assert error.verified == ("policy.megatron_cfg.optimizer.lr=5e-07",)
    for override in ("policy=null", "policy.megatron_cfg=3", "env=3", "policy.generation.colocated.enabled=false"):
        assert {error.verified for error in verdict_on(FLAGSHIP, override).diagnosis.errors} == {()}


@pytest.mark.parametrize(
    "override",
    ["data.train.data_path={}a.jsonl", "env.math.reward='{}a.py:f'", "policy.tokenizer.chat_template={}a.jinja"],
)
def test_a_missing_file_is_an_error_unless_its_folder_is_another_machines(override):
    assert "no file" in errors_of(FLAGSHIP, override.format(""))[0].cause
    verdict = verdict_on(FLAGSHIP, override.format("/lustre/mine/"))
    assert verdict.ok and "has no /lustre/mine" in warned(verdict)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("policy.megatron_cfg.peft={enabled:true,target_modules:down_proj}", "drifted"),
        (f"{VLLM}.num_first_layers_in_bf16=1", "is not fp8"),
        ("policy.megatron_cfg.peft={enabled:false,dropout:0.5}", ""),
        ("policy.megatron_cfg.peft={enabled:true,target_modules:o_proj,expert_layout:shared_outer}", "no routed"),
        (f"{VLLM}.kv_cache_dtype=fp8", "no effect on the embedded engine"),
        ("policy.megatron_cfg.peft=null", ""),
    ],
)
def test_an_adapter_or_fp8_setting_that_may_surprise_is_a_warning(override, expected):
    verdict = verdict_on(TINY, override)
    assert verdict.ok and expected in warned(verdict) and bool(verdict.warnings) == bool(expected)


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [(FLAGSHIP, "vLLM"), (f"{TINY}-async", "asynchronous rollouts"), (f"{TINY}-tool", "several turns"), (TINY, None)],
)
def test_deterministic_mode_warns_of_rollouts_that_cannot_repeat(recipe, cause):
    verdict = verdict_on(recipe, "policy.megatron_cfg.deterministic_mode=true")
    expected = [f"With {cause}, timing changes the rollouts, so two runs will differ."] if cause else []
    assert [own.cause for own in verdict.warnings if own.key.endswith("deterministic_mode")] == expected


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"sparse_attention_kernel": "tilelang"}, "TileLang's was over 2.5 times slower"),
        ({"sparse_attention_kernel": "cudnn"}, "needs FlashMLA"),
        ({"reference_kernels": "[indexer]"}, "Plain torch is slower"),
    ],
)
def test_a_kernel_other_than_ours_is_a_warning(choice, expected):
    verdict = verdict_on(FLAGSHIP, *megatron(**choice))
    assert verdict.ok and expected in warned(verdict)


def test_vllms_features_may_be_switched_off_where_nothing_needs_them():
    assert not errors_of(FLAGSHIP, f"+{KWARGS}.enable_lora=false", f"+{KWARGS}.enable_return_routed_experts=false")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_gated_deltanet_without_its_kernel_is_a_warning(precision):
    precisions = f"policy.precision={precision}", f"{VLLM}.precision=bfloat16"
    verdict = verdict_on("grpo-qwen3.5-9b-1n8g-megatron", *precisions, gpu="H200")
    assert ("DeltaNet runs as plain torch" in warned(verdict)) == (precision == "float32")


def test_a_folder_for_a_recipe_that_never_saves_is_named():
    assert "Nothing is saved" in warned(verdict_on(TINY, "checkpointing.checkpoint_dir=mine"))
    assert "Nothing is saved" not in warned(verdict_on(TINY, "checkpointing={checkpoint_dir:mine,enabled:false}"))


def test_a_fix_shows_no_secret(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "correct-horse")
    (error,) = verdict_on(TINY, "env.letters.optons={key:'${oc.env:JUDGE_API_KEY}'}").diagnosis.errors
    assert error.verified[-1] == "env.letters.options={key:'${oc.env:JUDGE_API_KEY}'}"


def test_a_segment_that_only_slurm_would_refuse_is_a_warning():
    verdict = verdict_on(FLAGSHIP, "cluster.segment_size=7")
    assert verdict.ok and "does not divide 64 nodes" in warned(verdict)


def test_without_the_model_the_rest_is_checked_and_the_gap_is_named():
    verdict = verdict_on(FLAGSHIP, "policy.model_name=/lustre/models/glm")
    assert not verdict.ok and verdict.as_json()["parameters"] is None and "stage splits" in verdict.skipped[0]
    status, output = run_check("--config", TINY, "policy.model_name=nobody/misspelt")
    assert (status, output.splitlines()[-1]) == (2, "Incomplete: 1 skipped check.")
    assert errors_of(FLAGSHIP, "policy.model_name=/lustre/models/glm", "cluster.num_nodes=60")


def test_too_little_memory_warns_and_never_blocks():
    small = ["cluster.num_nodes=16", *megatron(ep=16), f"{VLLM}.gpu_memory_utilization=0.2"]
    verdict = verdict_on(FLAGSHIP, *small, host_memory=256 * GIB)
    assert verdict.ok and all(text in warned(verdict) for text in ("for training", "host memory", "one sequence fits"))
    assert "too much" in "".join(paragraphs(verdict))
    assert "A GPU of" not in warned(verdict_on(FLAGSHIP, *small, gpu="B200"))


def test_a_gpu_is_a_name_or_a_size():
    assert [gpu_named(text).memory / GIB for text in ("h200", "48GB", "48 GiB", "48")] == [139, 48, 48, 48]
    with pytest.raises(UserError, match="A100, H100"):
        gpu_named("V100")


def test_a_checkpoints_size_is_that_of_a_stored_one():
    checkpoint = find_checkpoint(ROOT / "tests" / "fixtures" / "format_1")
    found, stored = Subject(str(checkpoint.folder / "config.yaml")).diagnose(), StoredTensors(checkpoint.tensors)
    actual = sum(tensor.nbytes for tensor in map(stored.read, stored.blocks) if isinstance(tensor, torch.Tensor))
    assert checkpoint_bytes(found.recipe.config, found.plan) == actual


@pytest.mark.slow
def test_suggestions_for_a_cluster_that_the_recipe_does_not_fit():
    subject = Subject(GLM_52, ["cluster.num_nodes=24"])
    found = subject.diagnose()
    suggestions = Search(subject, found.recipe.config, found.model, GPUS["H200"], None).best()
    assert found.errors and len({own.layout for own in suggestions}) == len(suggestions) > 3
    assert [own.seconds for own in suggestions] == sorted(own.seconds for own in suggestions)
    for own in suggestions[::3]:
        verdict = verdict_on(GLM_52, *subject.overrides, *own.overrides, gpu="H200")
        assert verdict.ok and verdict.resources.memory.peak == own.peak_memory <= 0.9 * GPUS["H200"].memory
        taken = Subject(GLM_52, [*subject.overrides, *own.overrides])
        config = taken.diagnose().recipe.config
        assert Search(taken, config, found.model, GPUS["H200"], None).current_cost() == own.seconds


def test_nothing_is_suggested_when_nothing_fits():
    subject = Subject(FLAGSHIP, ["cluster.num_nodes=1"])
    found = subject.diagnose()
    assert Search(subject, found.recipe.config, found.model, GPUS["H100"], None).best() == []


def test_the_resolved_config_names_its_sources_and_loads_again(tmp_path):
    template = "policy.tokenizer.chat_template='{{ messages }} # a: b\n\u2028'"
    recipe = load_recipe(FLAGSHIP, ["grpo.seed=7", "grpo.val_period=${grpo.seed}", template])
    found = {key: entry["from"].rpartition("/")[2] for key, entry in sources(recipe).items()}
    assert found["grpo.val_period"] == "command line, as ${grpo.seed}" and found["grpo.max_num_epochs"] == "default"
    assert found["cluster.num_nodes"].startswith(f"{FLAGSHIP}.yaml:")
    assert found["data.train.0.dataset_name"].startswith("grpo_math_1B.yaml:")
    assert found["policy.tokenizer.name"] == "default, ${policy.model_name}"
    assert yaml.safe_load(as_yaml(recipe)) == recipe.config.settings()
    (tmp_path / "again.yaml").write_text(as_yaml(recipe))
    assert load_config(tmp_path / "again.yaml") == recipe.config


def test_data_faults_are_counted_without_torch(tmp_path):
    rows = [("ab", "a"), ("ab", "a"), ("abc", ""), ("cd", "c"), ("a" * 60, "a")]
    (tmp_path / "train.csv").write_text("input,output\n" + "".join(f"{a},{b}\n" for a, b in rows))
    (tmp_path / "val.csv").write_text("input,output\ncd,c\ndd,d\n")
    status, output = run_check(
        *("--config", TINY, "--data", "--json", "~data.train", f"data.train.data_path={tmp_path}/train.csv"),
        f"data.validation.data_path={tmp_path}/val.csv",
    )
    report = json.loads(output)
    counts = [report["data"][name] for name in ("empty_golds", "duplicates", "validation_overlap", "prompts_too_long")]
    assert (status, counts, report["data"]["training_rows"]) == (0, [1, 1, 1, 1], 3)
    assert all(f"train.csv:{line}" in str(report["warnings"]) for line in (3, 4, 5, 6))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.max_input_seq_length=5", "prompts have over 5 tokens"),
        ("policy.tokenizer.chat_template='{{ messages.no.way }}'", "chat template or the tokenizer failed"),
        ("data.train.data_path=nowhere.jsonl", "no file nowhere.jsonl"),
    ],
)
def test_data_that_cannot_be_trained_on_is_an_error(override, expected):
    assert expected in check_data(tiny(override, "data.train.max_samples=20"), None).errors[0].cause


def test_a_folder_that_nemo_rl_wrote_is_refused_untouched(tmp_path):
    (tmp_path / "tmp_step_5").mkdir()
    (tmp_path / "tmp_step_5" / "training_info.json").write_text('{"total_steps": 5}')
    before = list(tmp_path.rglob("*"))
    script = [sys.executable, ROOT / "examples" / "run_grpo.py", "--config", TINY, "checkpointing.enabled=true"]
    result = subprocess.run([*script, f"checkpointing.checkpoint_dir={tmp_path}"], capture_output=True, text=True)
    assert result.returncode == 2 and "convert_megatron_to_hf.py" in result.stderr and "Verified fix" in result.stderr
    assert list(tmp_path.rglob("*")) == before


KWARGS, COLOCATED = "+policy.generation.vllm_kwargs", "policy.generation.colocated"
ON_ONE_GPU = "grpo-smollm2-135m-1n1g-megatron"


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        *((f"max_num_seqs:{value}", "max_num_seqs") for value in (0, -1, 1.5, "true", "abc")),
        ("kv_cache_memory_bytes:4GB", "kv_cache_memory_bytes"),
        ("max_num_seqs:512,max_num_batched_tokens:64", "max_num_batched_tokens"),
        ("enable_chunked_prefill:false,max_num_batched_tokens:8", "max_num_batched_tokens"),
    ],
)
def test_a_limit_that_vllm_would_refuse_is_an_error(settings, key):
    (error,) = Subject(ON_ONE_GPU, [f"{KWARGS}={{{settings}}}"]).diagnose().errors
    assert error.key == f"policy.generation.vllm_kwargs.{key}"


def test_a_cache_size_is_planned_for_however_it_is_written():
    verdicts = (verdict_on(ON_ONE_GPU, f"{KWARGS}.kv_cache_memory_bytes={own}") for own in ("2e10", 2 * 10**10))
    assert [own.resources.memory.engine.parts["KV cache"] for own in verdicts] == [2e10, 2e10]


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("grpo_math_1B", ["cluster.ranks_per_gpu=16"]),
        (ON_ONE_GPU, [f"{KWARGS}.kv_cache_memory_bytes=1000"]),
        ("grpo-glm4.7-flash-1n8g-megatron", [f"{COLOCATED}.offload_engine=nothing"]),
        ("grpo-glm5.2-72n8g-megatron-noncolocated", [f"{COLOCATED}.offload_engine=cache"]),
    ],
)
def test_a_warning_names_the_key_that_was_set(recipe, overrides):
    key = overrides[0].removeprefix("+").partition("=")[0]
    assert key in [warning.key for warning in verdict_on(recipe, *overrides).warnings]
