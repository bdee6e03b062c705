"""Why vLLM and the trainer differ on the mini GLM-5.2, layer by layer, on one GPU.

    python benchmarks/mismatch.py [OVERRIDE ...]

The overrides are of the mini's recipe, whose first prompt is used whole, and cut to fit under index_topk. vLLM samples
a response, and then scores it in one prefill, where its selections, routes and states are recorded. The trainer scores
the same tokens with more and more of those choices replayed. An error is the mean absolute difference in
log-probability from that prefill; a layer's cell has the share of selected keys that differ, and the relative
difference of its output. A second table compares the trainer with the sampler itself, whose choices are captured and
replayed as in a run.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from nemo_rl.config import load_config
from nemo_rl.data.examples import load_examples
from nemo_rl.data.packing import pack_sequences
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.distributed.network import restrict_connections
from nemo_rl.generation.vllm.indexer import CAPTURE_ARGUMENTS, selections_in
from nemo_rl.planning.plan import make_plan
from nemo_rl.policy.compat.imports import import_megatron
from nemo_rl.policy.group import packing_of
from nemo_rl.records.replay import NO_REPLAY, Replay
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.selections import REPLAYED_KEYS
from nemo_rl.records.trajectory import Sample
from nemo_rl.runtime.specs import policy_spec

SETTINGS = ["policy.generation.backend=vllm", "policy.megatron_cfg.optimizer={optimizer:sgd,sgd_momentum:0}"]
CONFIG = load_config("grpo-glm5.2-mini-1n1g-megatron", [*SETTINGS, *sys.argv[1:]])
SPEC, DEVICE = policy_spec(CONFIG, make_plan(CONFIG)), torch.device("cuda", 0)
MODEL, RESPONSE = SPEC.model.architecture, 512
TOP_K = MODEL.indexer.top_k


@dataclass
class Record:
    sample: Sample  # with the prefill's routes
    sampled: np.ndarray
    choices: Replay  # the sampler's
    scored: np.ndarray
    selections: dict[int, np.ndarray]  # by layer, [tokens, top_k]
    states: dict[int, np.ndarray]  # by layer, [response, hidden]


def in_vllm(prompts: list[np.ndarray]) -> list[Record]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the hooks run in this process
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SPEC.model.hf_config))
        kinds = {True: torch.float32, False: torch.bfloat16}
        tensors = {
            own.name: SPEC.initial_value(own, DEVICE).to("cpu", kinds[own.float32]) for own in SPEC.model.weights
        }
        save_file(tensors, f"{folder}/model.safetensors")
        sizes = {"max_model_len": 8192, "max_num_batched_tokens": 8192, "max_num_seqs": 4}
        sizes |= {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.05}
        switches = dict.fromkeys(["enforce_eager", "skip_tokenizer_init", "enable_return_routed_experts"], True)
        llm = LLM(folder, dtype="bfloat16", **sizes, **switches, **CAPTURE_ARGUMENTS)
    ((model,), selections, states) = llm.apply_model(lambda own: own.model), {}, {}

    def keep(layer, module, inputs, outputs):
        if len(outputs[0]) > RESPONSE:  # a prefill
            selections[layer] = model.topk_indices_buffer[: len(outputs[0]) - 1].cpu().numpy()
            states[layer] = (outputs[0].float() + outputs[1].float())[-RESPONSE - 1 : -1].cpu().numpy()

    for layer, module in enumerate(model.layers):
        module.register_forward_hook(partial(keep, layer))

    def run(tokens: np.ndarray, **settings: int):
        request = {"prompt_token_ids": tokens.tolist(), "cache_salt": str(len(tokens))}
        return llm.generate(request, SamplingParams(seed=0, ignore_eos=True, detokenize=False, **settings))[0]

    def record(prompt: np.ndarray) -> Record:
        sampled = run(prompt, max_tokens=RESPONSE, logprobs=0).outputs[0]
        response = np.array(sampled.token_ids, np.int32)
        scored = run(np.concatenate([prompt, response]), max_tokens=1, prompt_logprobs=0)
        routed_experts = scored.outputs[0].routed_experts[: len(prompt) + RESPONSE - 1, MODEL.routed_layers]
        returned, inputs = sampled.routed_experts, len(prompt) + RESPONSE - 1
        as_sampled, as_scored = (
            np.array([entry[token].logprob for entry, token in zip(own, response.tolist(), strict=True)])
            for own in (sampled.logprobs, scored.prompt_logprobs[-RESPONSE:])
        )
        return Record(
            replace(Sample.scoring(prompt, response), replay=Replay(routed_experts)),
            as_sampled,
            Replay(returned[:inputs, MODEL.routed_layers], selections_in(returned, inputs, MODEL)),
            as_scored,
            {**selections},
            {**states},
        )

    return list(map(record, prompts))


def in_trainer(trainer, record: Record, indexer: str, routed_experts: bool) -> str:
    """`indexer` is bfloat16, FP8, or replayed."""
    keys, drifts, hooks, length = {}, {}, [], len(record.sample.prompt) + RESPONSE - 1

    def select(layer, module, inputs, own):
        theirs = own.clone()
        theirs[TOP_K:length] = torch.from_numpy(record.selections[layer][TOP_K:]).sort().values
        both = torch.cat([own, theirs], 1)[length - RESPONSE : length].sort().values
        keys[layer] = 1 - float((both.diff() == 0).sum()) / (RESPONSE * TOP_K)
        return theirs if indexer == "replayed" else own

    def compare(layer, module, inputs, outputs):
        ours, theirs = outputs[0][length - RESPONSE : length, 0].float().cpu(), torch.from_numpy(record.states[layer])
        drifts[layer] = float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).mean())

    for layer, module in trainer.model.layers.items():
        hooks.append(module.register_forward_hook(partial(compare, layer)))
        if layer in MODEL.indexer.layers:
            module.self_attn.indexer.shape = replace(MODEL.indexer, in_fp8=indexer != "bfloat16")
            hooks.append(module.self_attn.indexer.register_forward_hook(partial(select, layer)))
    sample = record.sample if routed_experts else replace(record.sample, replay=NO_REPLAY)
    batches = pack_sequences([sample], packing_of(CONFIG.policy, False, 1), 1)[0].micro_batches()
    error = np.abs(trainer.forward(batches, Sampling()).logprobs[0] - record.scored).mean()
    for hook in hooks:
        hook.remove()
    cells = [(f"{keys[layer]:.2%} of keys, " if layer in keys else "") + f"{own:.2%}" for layer, own in drifts.items()]
    return f"| {indexer} | {'replayed' if routed_experts else 'own'} | {error:.4f} | {' | '.join(cells)} |"


def against_the_sampler(trainer, record: Record) -> None:
    print("| Replayed | Error | token_mult_prob_error | Selected keys that differ |")
    for kinds in ((), ("routed_experts",), ("selections",), ("routed_experts", "selections")):
        sample = replace(record.sample, replay=record.choices.only(kinds))
        batches = pack_sequences([sample], packing_of(CONFIG.policy, False, 1), 1)[0].micro_batches()
        result = trainer.forward(batches, Sampling())
        errors = np.abs(result.logprobs[0] - record.sampled)
        reselected, keys = (result.statistics.get(name) for name in REPLAYED_KEYS)
        share = f"{reselected / keys:.2%}" if keys else ""
        print(f"| {', '.join(kinds)} | {errors.mean():.4f} | {np.exp(errors).mean():.4f} | {share} |", flush=True)


def report(records: list[Record]) -> None:
    import_megatron()
    from nemo_rl.policy.trainer import Trainer

    dist.init_process_group(dist.get_default_backend_for_device(DEVICE), store=dist.HashStore(), rank=0, world_size=1)
    trainer = Trainer(SPEC, DEVICE, timedelta(minutes=5))
    for record, indexers in zip(records, (["FP8"], ["bfloat16", "FP8", "replayed"]), strict=True):
        within = np.abs(record.sampled - record.scored).mean()
        print(f"\nAfter {len(record.sample.prompt)} tokens. vLLM's sampling differs from its prefill by {within:.4f}.")
        print("| Selections | Routes | Error | Each layer |")
        for indexer in indexers:
            print(
                *(in_trainer(trainer, record, indexer, routed_experts) for routed_experts in (False, True)),
                sep="\n",
                flush=True,
            )
        against_the_sampler(trainer, record)
    dist.destroy_process_group()


if __name__ == "__main__":
    restrict_connections(CONFIG.cluster)
    whole = Tokenizer(CONFIG.policy.tokenizer, MODEL.vocab_size).encode(load_examples(CONFIG).train[0])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(in_vllm, [whole[: TOP_K - RESPONSE], whole]).result()
    report(found)
