"""The policy update of a GRPO step on the mini GLM-5.2 and one GPU, against TRL's GRPOTrainer on the same rollouts.

    uv run --with trl==1.20.0 benchmarks/grpo_update.py [--tiny]

An update is three groups of 8, with prompts of 2,048 tokens and responses of 1,024, and AdamW's step. Each side takes
the fastest of its settings that fit. TRL has no float32 master weights, which favours it. A time counts only if the
first update's gradient norm agrees with ours. The last row is the cost of `deterministic_mode`. `--tiny` tries the
script on a CPU, with the tiny GLM-5.2.
"""

import os
import sys
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import pairwise
from statistics import median

import numpy as np
import torch
import torch.distributed as dist
from settings import measured, now
from transformers import AutoConfig, AutoModelForCausalLM, TrainerCallback

from nemo_rl.config import load_config
from nemo_rl.data.packing import pack_sequences
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.distributed.determinism import make_deterministic
from nemo_rl.distributed.network import restrict_connections
from nemo_rl.losses.objective import Objective
from nemo_rl.planning.plan import make_plan
from nemo_rl.policy.compat.imports import import_megatron
from nemo_rl.policy.group import packing_of
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Sample
from nemo_rl.runtime.specs import policy_spec

IS_TINY = "--tiny" in sys.argv
RECIPE = "grpo-glm5.2-tiny-1n0g-megatron" if IS_TINY else "grpo-glm5.2-mini-1n1g-megatron"
PROMPT, RESPONSE, DEVICE = (32, 16, torch.device("cpu")) if IS_TINY else (2048, 1024, torch.device("cuda", 0))
GROUPS, GROUP, UPDATES = 3, 8, 4
CONFIG = load_config(RECIPE)


@dataclass(frozen=True)
class Result:
    seconds: float
    first_norm: float


def result_of(clock: list[float], norms: list[float]) -> Result:
    return Result(median(end - start for start, end in pairwise(clock[1:])), norms[0])


def write_model(folder: str) -> int:
    """The result is the size of its vocabulary."""
    torch.manual_seed(0)
    with DEVICE:
        config = AutoConfig.for_model(**make_plan(CONFIG).model.hf_config | {"num_nextn_predict_layers": 0})
        AutoModelForCausalLM.from_config(config, dtype=CONFIG.policy.precision).save_pretrained(folder)
    return config.vocab_size


def rollouts(vocabulary: int) -> list[Sample]:
    rng = np.random.default_rng(0)
    return [
        Sample.scoring(prompt, rng.integers(vocabulary, size=RESPONSE, dtype=np.int32)).with_columns(
            advantage=np.float32(rng.normal()), sampler=np.zeros(RESPONSE, np.float32)
        )
        for prompt in rng.integers(vocabulary, size=(GROUPS, PROMPT), dtype=np.int32)
        for _ in range(GROUP)
    ]


def ours(folder: str, samples: list[Sample], recompute: bool) -> Result:
    from nemo_rl.policy.trainer import Trainer

    overrides = [
        f"policy={{model_name:'{folder}',random_init:false}}",
        f"policy.sequence_packing.train_mb_tokens={PROMPT + GROUP * RESPONSE}",
        f"policy.megatron_cfg={{activation_checkpointing:{recompute},empty_unused_memory_level:0}}",
        "loss_fn.use_importance_sampling_correction=false",
    ]
    config = load_config(RECIPE, overrides)
    trainer = Trainer(policy_spec(config, make_plan(config)), DEVICE, timedelta(minutes=5))
    loss, clock, norms = Objective(config.loss_fn, len(samples) * RESPONSE, len(samples), 0), [now()], []
    for step in range(1, UPDATES + 1):
        trainer.forward_backward(
            pack_sequences(samples, packing_of(config.policy, True, 1), 1)[0].micro_batches(), Sampling(), loss
        )
        norms.append(trainer.step(step).grad_norm)
        clock.append(now())
    return result_of(clock, norms)


def theirs(folder: str, samples: list[Sample], recompute: bool, micro_batch: int) -> Result:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def stacked(values: list) -> torch.Tensor:
        return torch.tensor(np.stack(values), device=DEVICE)

    class Replaying(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            prompts, responses = stacked([own.prompt for own in samples]), stacked([own.response for own in samples])
            return {
                "prompt_ids": prompts.long(),
                "prompt_mask": torch.ones_like(prompts),
                "completion_ids": responses.long(),
                "completion_mask": torch.ones_like(responses),
                "advantages": stacked([own.columns["advantage"] for own in samples]),
                "num_items_in_batch": torch.tensor(responses.numel(), device=DEVICE),
            }

    class Clock(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            clock.append(now())

        on_step_end = on_train_begin

    model, clock = AutoModelForCausalLM.from_pretrained(folder, dtype=CONFIG.policy.precision), []
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".indexer." not in name and ".mlp.gate." not in name)  # as ours
    arguments = GRPOConfig(
        folder,
        max_steps=UPDATES,
        num_generations=GROUP,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=len(samples) // micro_batch,
        gradient_checkpointing=recompute,
        router_aux_loss_coef=0.0,
        use_cpu=IS_TINY,
        bf16=not IS_TINY,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    rows, tokenizer = Dataset.from_dict({"prompt": [""] * 99}), Tokenizer(CONFIG.policy.tokenizer, None).hf
    trainer = Replaying(model, lambda **unused: [], arguments, rows, processing_class=tokenizer, callbacks=[Clock()])
    trainer.train()
    return result_of(clock, [row["grad_norm"] for row in trainer.state.log_history if "grad_norm" in row])


if __name__ == "__main__":
    restrict_connections(CONFIG.cluster)
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # the last row is too late to set it
    import_megatron()
    with tempfile.TemporaryDirectory() as scratch:
        work = (scratch, rollouts(write_model(scratch)))
        peer = measured(partial(theirs, *work), recompute=(False, True), micro_batch=(1, 2, 4))[0]
        dist.init_process_group("gloo" if IS_TINY else "nccl", store=dist.HashStore(), rank=0, world_size=1)
        best, settings = measured(partial(ours, *work), recompute=(False, True))[0]
        make_deterministic()
        rows = {"nemo_rl": (best, settings), "TRL": peer, "deterministic": (ours(*work, **settings), settings)}
    for name, (own, chosen) in rows.items():
        np.testing.assert_allclose(own.first_norm, best.first_norm, rtol=1e-3 if IS_TINY else 0.05)
        print(f"{name}: {own.seconds * 1000:.0f} ms, {own.seconds / best.seconds:.2f} of ours, with {chosen}")
    dist.destroy_process_group()
