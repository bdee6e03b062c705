"""Indexer replay and the indexer's adapter in whole runs, and vLLM's capture against transformers."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

from nemo_rl.config import load_config
from nemo_rl.generation.vllm.indexer import CAPTURE_ARGUMENTS, selections_in
from nemo_rl.models.model import read_model
from nemo_rl.planning import engines
from tests.support import one_process
from tests.support.miniatures import GENERATION, VLLM, miniature
from tests.support.models import as_token_pairs, load_reference, write_checkpoint
from tests.support.recipes import lora, megatron, series, train
from tests.unit.generation.test_selections import keys_in

REPLAY, SHARE, ERROR = (
    "policy.indexer_replay.enabled",
    "train/indexer_replay/reselected_share",
    "train/token_mult_prob_error",
)
LOSS = megatron(**{"model_overrides.dsa_indexer_loss_coeff": 0.01})
GLM, DEEPSEEK = "grpo-glm5.2-8n8g-megatron-lora", "grpo-deepseek-v3.2-32n8g-megatron"


@pytest.mark.slow
def test_replay_lowers_the_mismatch_with_an_engine_that_rounds(tmp_path):
    rounding = [f"{VLLM}.precision=fp8", "loss_fn.use_importance_sampling_correction=true", "grpo.max_num_steps=1"]
    rounding += ["policy.router_replay.enabled=true"]
    (own,), (replayed,) = (one_process.train(tmp_path / on, *rounding, f"{REPLAY}={on}") for on in ("false", "true"))
    assert SHARE not in own and 0 < replayed[SHARE] < 0.1
    assert replayed[ERROR] - 1 < 0.9 * (own[ERROR] - 1)


@pytest.mark.nightly
def test_the_indexers_adapter_learns_and_reaches_the_engine_and_the_export(tmp_path):
    """The engine and the trainer select the same keys only if both have the adapter."""
    overrides = [f"{REPLAY}=true", *lora(target_modules="'indexer.*'"), *LOSS, *megatron(**{"optimizer.lr": 1e-2})]
    overrides += ["grpo.max_num_steps=4", f"checkpointing={{enabled:true,checkpoint_dir:{tmp_path}/saved}}"]
    metrics = one_process.train(tmp_path / "logs", *overrides)
    losses = series(metrics, "train/indexer_loss")
    assert losses[-1] < 0.8 * losses[0] and max(series(metrics, SHARE)) < 1e-3
    assert max(series(metrics, "train/num_skipped_samples")) == 0
    one_process.run("export", tmp_path / "saved/step_4", tmp_path / "adapter", "--adapter")
    factors = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert len(factors) == 2 * 3 * 2 and all(".indexer." in name and own.any() for name, own in factors.items())


def with_long_prompts(recipe):
    """About twice index_topk, so that a token has a real choice."""
    settings = yaml.safe_load(Path(recipe).read_text())
    for source in settings["data"]["train"]:
        source |= {"system_prompt": " ".join(map(str, range(950))), "system_prompt_file": None}
    Path(recipe).write_text(yaml.safe_dump(settings))
    return recipe


@pytest.mark.gpu
@pytest.mark.parametrize("tensor", [1, 2])
def test_vllm_selects_as_the_trainer_does_while_the_indexer_learns(tmp_path, tensor):
    changes = {REPLAY: True, engines.TENSOR: tensor, f"{VLLM}.enforce_eager": tensor > 1}
    changes |= {f"{GENERATION}.colocated.offload_engine": "everything" if tensor == 1 else "nothing"}
    overrides = [*lora(target_modules="[kv_b_proj,o_proj,'indexer.*']"), *LOSS, *megatron(**{"optimizer.lr": 1e-3})]
    metrics = train(tmp_path / "logs", *overrides, recipe=with_long_prompts(miniature(GLM, tmp_path, changes)))
    losses, shares, errors = (series(metrics, name) for name in ("train/indexer_loss", SHARE, ERROR))
    print(losses, shares, errors)
    assert losses[-1] < losses[0] and max(shares) < 2 * shares[0] < 0.04 and max(errors) < 1.03


@pytest.mark.gpu
@pytest.mark.parametrize(("recipe", "drafts"), [(GLM, 0), (DEEPSEEK, 2)], ids=["glm5.2", "deepseek-v3.2-drafting"])
def test_every_token_keeps_its_own_selections_in_vllm(tmp_path, monkeypatch, recipe, drafts):
    """With CUDA graphs, chunked prefill, the prefix cache, preemption and sleep. Other keys would differ by half."""
    from vllm import LLM, SamplingParams

    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    model = read_model(load_config(miniature(recipe, tmp_path)).policy)
    write_checkpoint(model.hf_config | {"num_nextn_predict_layers": int(drafts > 0)}, folder := tmp_path / "weights")
    sizes = {"max_model_len": 4800, "max_num_batched_tokens": 1000, "max_num_seqs": 8, "num_gpu_blocks_override": 148}
    sizes |= {"block_size": 64, "kv_cache_memory_bytes": 1 << 28, "gpu_memory_utilization": 0.05}
    switches = dict.fromkeys(["skip_tokenizer_init", "enable_return_routed_experts", "enable_sleep_mode"], True)
    speculation = {"method": "mtp", "num_speculative_tokens": drafts} if drafts else None
    options = {"dtype": "bfloat16", "speculative_config": speculation, "disable_log_stats": False}
    llm = LLM(str(as_token_pairs(folder) if drafts else folder), **options, **sizes, **switches, **CAPTURE_ARGUMENTS)
    reference = load_reference(folder, torch.bfloat16).cuda()
    prompts = [np.random.default_rng(length).integers(256, size=length).tolist() for length in (4301, 4130)] * 3
    asked = [SamplingParams(seed=seed, max_tokens=300, ignore_eos=True, detokenize=False) for seed in range(6)]

    def differing(count):
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts[:count]], asked[:count])
        return [differing_keys(result, reference, model.architecture) for result in results]

    shares = differing(6)
    counters = {metric.name: metric.value for metric in llm.get_metrics() if hasattr(metric, "value")}
    print({name: value for name, value in counters.items() if "preempt" in name or "prefix" in name or "spec_" in name})
    llm.sleep(1)
    llm.wake_up()
    shares = np.concatenate([*shares, *differing(1)])
    assert shares[:, 0].max() < 0.1 and shares.max() < 0.25
    assert counters["vllm:num_preemptions"] and counters["vllm:prefix_cache_hits"]
    if drafts:
        assert 0 < counters["vllm:spec_decode_num_accepted_tokens"] < counters["vllm:spec_decode_num_draft_tokens"]


@torch.no_grad()
def differing_keys(result, reference, model):
    """[tokens beyond index_topk, indexers]: the share of vLLM's keys that transformers does not select."""
    tokens, top_k, expected = [*result.prompt_token_ids, *result.outputs[0].token_ids[:-1]], model.indexer.top_k, []
    indexers = (module for name, module in reference.named_modules() if name.endswith(".indexer"))
    hooks = [own.register_forward_hook(lambda _, __, keys: expected.append(keys[0, top_k:].cpu())) for own in indexers]
    reference(torch.tensor([tokens], device=reference.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    selections = selections_in(result.outputs[0].routed_experts, len(tokens), model)
    ours = np.array([keys_in(selections[position], position) for position in range(top_k, len(tokens))])
    shares = 1 - (np.diff(np.sort(np.concatenate([ours, np.stack(expected, 1)], 2))) == 0).sum(2) / top_k
    print("Keys that differ, by indexer: mean", shares.mean(0), "most", shares.max(0), "sampled", shares[-299:].mean(0))
    return shares
