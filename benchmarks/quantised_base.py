"""LoRA on a quantised base at GLM-5's widths and on one GPU, against bfloat16 and against PEFT with bitsandbytes.

    uv run --with bitsandbytes==0.51.0 benchmarks/quantised_base.py [--tiny]

The model is two random MoE layers with 32 experts, as a rank has them at EP 8, and a small vocabulary. A step is the
forward and backward passes over sequences of 2,048 tokens, without recomputation, and AdamW's update. "Stored" is the
size of a checkpoint in that form. "Peak" is that of the larger step, with what `nemo-rl check` predicts.

The errors are those of the median log-probability and the adapter's gradient, against the dequantised model. A form's
figures count only if each is under half of what the form itself changes, which is in brackets. PEFT's count only if it
is about as near to our bfloat16 as our NF4 is. transformers leaves the experts in bfloat16, so the last row quantises
them too, with bitsandbytes' parametrization. PEFT has its adapter in bfloat16, which favours it, and takes its fastest
micro-batch. `--tiny` tries the script on a CPU, where it cannot measure memory.
"""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from statistics import median

import numpy as np
import torch
import torch.distributed as dist
from settings import free_memory, now

from nemo_rl.config import load_config
from nemo_rl.data.packing import pack_sequences
from nemo_rl.distributed.network import restrict_connections
from nemo_rl.models.quantised import ITEM_BYTES
from nemo_rl.planning.hardware import GIB, GPUS
from nemo_rl.planning.memory import estimate_memory
from nemo_rl.planning.plan import make_plan
from nemo_rl.policy.compat.imports import import_megatron
from nemo_rl.policy.group import packing_of
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Sample
from nemo_rl.runtime.specs import policy_spec

IS_TINY = "--tiny" in sys.argv
RECIPE = f"grpo-glm5.2-{'tiny-1n0g' if IS_TINY else 'mini-1n1g'}-megatron-lora"
LENGTH, DEVICE = (16, torch.device("cpu")) if IS_TINY else (2048, torch.device("cuda", 0))
SEQUENCES, REPEATS, RANK, VOCABULARY = (2, 8), 5, 16, 1024
MODEL = "num_hidden_layers:2,first_k_dense_replace:0,indexer_types:[full,shared],num_nextn_predict_layers:0"
EXPERTS = "initializer_range:0.02" if IS_TINY else "n_routed_experts:32,num_experts_per_tok:8"
OVERRIDES = [
    f"++policy.hf_config_overrides={{{MODEL},{EXPERTS},vocab_size:{VOCABULARY}}}",
    f"policy={{precision:bfloat16,max_total_sequence_length:{LENGTH},router_replay:{{enabled:false}}}}",
    f"policy.sequence_packing={{train_mb_tokens:{max(SEQUENCES) * LENGTH},logprob_mb_tokens:{LENGTH}}}",
    f"policy.megatron_cfg={{activation_checkpointing:false,empty_unused_memory_level:0,peft:{{dim:{RANK}}}}}",
    "policy.megatron_cfg.optimizer.lr=0",  # so that every model has the same adapter
]
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(max(SEQUENCES), LENGTH), dtype=np.int32)


@dataclass(frozen=True)
class Result:
    logprobs: np.ndarray
    gradient: torch.Tensor
    seconds: tuple[float, ...] = ()
    base: int = 0  # bytes
    peak: int = 0


def planned(form: str | None) -> tuple:
    config = load_config(RECIPE, [*OVERRIDES, f"policy.megatron_cfg.peft.base_precision={form or 'null'}"])
    return config, make_plan(config)


def stored_bytes(form: str | None) -> int:
    model = planned(form)[1].model
    tensors = (model.quantisation.stored_tensors(w) if model.form_of(w) else [w] for w in model.weights)
    return sum(w.size * ITEM_BYTES[w.dtype or "bfloat16"] for own in tensors for w in own)


def timed(step: Callable[[], object]) -> float:
    step()
    clock = [now(), *((step(), now())[1] for _ in range(REPEATS))]
    return median(np.diff(clock))


def start_counting() -> int:
    free_memory()
    if not IS_TINY:
        torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def ours(form: str | None, dequantised: bool = False) -> Result:
    from nemo_rl.policy.trainer import Trainer

    before, (config, plan) = start_counting(), planned(None if dequantised else form)
    trainer, quantised = Trainer(policy_spec(config, plan), DEVICE, timedelta(minutes=5)), policy_spec(*planned(form))
    for shard in (shard for shard in trainer.base if dequantised and quantised.model.form_of(shard.weight)):
        shard.data.copy_(quantised.initial_value(shard.weight, DEVICE))
    samples, packing = [Sample.scoring(row[:1].copy(), row[1:]) for row in TOKENS], packing_of(config.policy, True, 1)
    batches = [pack_sequences(samples[:count], packing, 1)[0].micro_batches() for count in SEQUENCES]
    backward = partial(trainer.forward_backward, sampling=Sampling(), loss=lambda own: (-own.logprobs.mean(), {}))
    logprobs = backward(batches[0]).logprobs
    gradient = torch.cat([own.grad.flatten() for own in trainer.model.parameters() if own.requires_grad]).cpu()
    result = Result(np.stack([logprobs[index] for index in range(SEQUENCES[0])]), gradient)
    if dequantised:
        return result
    seconds = tuple(timed(lambda own=own: (backward(own), trainer.step(1))) for own in batches)
    adapter = 16 * len(gradient)  # its values, its gradient and two moments
    base, peak = torch.cuda.memory_allocated() - before - adapter, torch.cuda.max_memory_allocated() - before
    return replace(result, seconds=seconds, base=base, peak=peak)


def theirs(quantises_experts: bool) -> Result:
    from bitsandbytes.nn.parametrize import replace_parameter_4bit
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, BitsAndBytesConfig, GlmMoeDsaForCausalLM

    before, spec = start_counting(), policy_spec(*planned(None))
    model = GlmMoeDsaForCausalLM.from_pretrained(
        None,
        config=AutoConfig.for_model(**spec.model.hf_config),
        state_dict={w.name: spec.initial_value(w, DEVICE).bfloat16() for w in spec.model.weights},
        quantization_config=BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=torch.bfloat16,
            llm_int8_skip_modules=["lm_head", "wq_b", "wk", "weights_proj"],
        ),
        dtype=torch.bfloat16,
        device_map=DEVICE,
        experts_implementation="grouped_mm",
    )
    blocks = [layer.mlp for layer in model.model.layers]
    dense = [module for module in spec.model.lora.targets if ".experts." not in module]
    adapter = LoraConfig(r=RANK, target_modules=dense, target_parameters=["experts.gate_up_proj"])
    model = get_peft_model(model, adapter, autocast_adapter_dtype=False).train()
    for block in blocks * quantises_experts:  # last, or PEFT would not find their parameters
        for name in ("gate_up_proj", "down_proj"):
            replace_parameter_4bit(block.experts.base_layer, name, blocksize=64)
        # PEFT 0.22 means to take its own parametrization off after a pass, and fails to where there are two.
        warnings.filterwarnings("ignore", "Could not find any LoRA parametrization")
        block.experts.register_forward_hook(lambda own, *_: own.base_layer.parametrizations.gate_up_proj.__delitem__(1))
    trained, tokens = [own for own in model.parameters() if own.requires_grad], torch.tensor(TOKENS).long().to(DEVICE)
    base = start_counting() - before - sum(own.nbytes for own in trained)
    optimizer = torch.optim.AdamW(trained, lr=0, fused=True)

    def backward(rows: torch.Tensor) -> torch.Tensor:
        logits = model(input_ids=rows[:, :-1], use_cache=False).logits
        logprobs = logits.float().log_softmax(-1).gather(2, rows[:, 1:, None])[..., 0]
        (-logprobs.mean()).backward()
        return logprobs.detach()

    def step(count: int, micro_batch: int) -> None:
        optimizer.zero_grad()
        for rows in tokens[:count].split(micro_batch):
            backward(rows)
        optimizer.step()

    result = Result(
        backward(tokens[: SEQUENCES[0]]).cpu().numpy(), torch.cat([p.grad.flatten() for p in trained]).cpu()
    )
    seconds = tuple(min(timed(partial(step, n, size)) for size in SEQUENCES if size <= n) for n in SEQUENCES)
    return replace(result, seconds=seconds, base=base, peak=torch.cuda.max_memory_allocated() - before)


def logprob_distance(one: Result, other: Result) -> float:
    return float(np.median(np.abs(one.logprobs - other.logprobs)))


def distances(one: Result, other: Result) -> np.ndarray:
    return np.array([logprob_distance(one, other), (one.gradient - other.gradient).norm() / other.gradient.norm()])


def report(name: str, own: Result, plain: Result, form: str | None, is_right: bool, evidence: str) -> bool:
    stored, predicted = stored_bytes(form), ""
    if not name.startswith("PEFT"):
        parts = estimate_memory(*planned(form), GPUS["H100"]).stages[0].phases["training"]
        predicted = f" ({sum(size for part, size in parts.items() if part not in ('overhead', 'buffers')) / GIB:.2f})"
    cells = [
        f"{stored / GIB:.2f}",
        f"{own.base / GIB:.2f}, {own.base / stored:.3f}",
        f"{own.peak / GIB:.2f}{predicted}",
    ]
    cells += [f"{a * 1000:.1f} ms, {a / b:.2f}" for a, b in zip(own.seconds, plain.seconds, strict=True)]
    print(f"| {name} | {' | '.join(cells) if is_right else 'WRONG'} | {evidence} |", flush=True)
    return is_right


if __name__ == "__main__":
    restrict_connections(planned(None)[0].cluster)
    import_megatron()
    dist.init_process_group("gloo" if IS_TINY else "nccl", store=dist.HashStore(), rank=0, world_size=1)
    where, steps = "a CPU" if IS_TINY else torch.cuda.get_device_name(), (f"{n * LENGTH:,} tokens" for n in SEQUENCES)
    print(f"| On {where} | Stored GiB | Base GiB | Peak GiB | {' | '.join(steps)} | Error |", flush=True)
    plain = ours(None)
    passed = [report("bfloat16", plain, plain, None, True, "")]
    for form in ("fp8", "int4", "nf4"):
        own, expected = ours(form), ours(form, dequantised=True)
        errors, roundings = distances(own, expected), distances(plain, expected)
        evidence = ", ".join(f"{error:.4f} ({rounding:.4f})" for error, rounding in zip(errors, roundings, strict=True))
        passed.append(report(form, own, plain, form, bool((errors < roundings / 2).all()), evidence))
    for name, quantises_experts in (("PEFT, NF4 but for the experts", False), ("PEFT, NF4", True)):
        own = theirs(quantises_experts)
        is_right = (error := logprob_distance(own, plain)) < 1.5 * roundings[0] and own.gradient.norm() > 0
        passed.append(report(name, own, plain, "nf4", is_right, f"{error:.4f} from bfloat16"))
    dist.destroy_process_group()
    sys.exit(not all(passed))
