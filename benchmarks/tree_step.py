"""An update on agents' episodes as trees, against the same calls as separate sequences, on one GPU.

    python benchmarks/tree_step.py [--tiny] [--context TOKENS] [dense] [sparse]

An episode has a context of 4,096 tokens and 16 calls. Each call samples 256 tokens, and the template then rewrites
them: the history gets 192 others, for the answer without its reasoning and a tool's result. No call's sequence is
therefore a prefix of another's. An update is two episodes, with packing and AdamW's step. The models have random
weights: Qwen2.5-1.5B without recompute, and the mini GLM-5.2 with it. A micro-batch has one tree or two calls.

A time counts only if both sides give the same log-probabilities, loss and gradient norm. `--tiny` tries the script on
a CPU, with tiny models, and its times mean nothing.
"""

import argparse
from dataclasses import dataclass
from datetime import timedelta
from statistics import median

import numpy as np
import torch
import torch.distributed as dist
from settings import free_memory, now

from nemo_rl.config import load_config
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.data.packing import Packing, pack_sequences
from nemo_rl.distributed.allocator import use_expandable_segments
from nemo_rl.distributed.network import restrict_connections
from nemo_rl.losses.objective import Objective
from nemo_rl.models.model import read_model
from nemo_rl.planning.plan import make_plan
from nemo_rl.policy.compat.imports import import_megatron
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Branch, Sample

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("models", nargs="*", default=["dense", "sparse"])
parser.add_argument("--tiny", action="store_true")
parser.add_argument("--context", type=int)
OPTIONS = parser.parse_args()
TINY = OPTIONS.tiny
DEVICE = torch.device("cpu") if TINY else torch.device("cuda", 0)
RECIPE = "grpo-glm5.2-tiny-1n0g-megatron" if TINY else "grpo-glm5.2-mini-1n1g-megatron"
CONTEXT, SAMPLED, REWRITTEN = (OPTIONS.context or 64, 4, 3) if TINY else (OPTIONS.context or 4096, 256, 192)
CALLS, ADVANTAGES = 16, (1.0, -0.5)
TREE_TOKENS = CONTEXT + CALLS * (SAMPLED + REWRITTEN)
SMALL = "+policy.hf_config_overrides={num_hidden_layers:2,hidden_size:96,intermediate_size:64,vocab_size:512}"
QWEN = ["policy.model_name=Qwen/Qwen2.5-1.5B", "policy.megatron_cfg.activation_checkpointing=false"]
MODELS = {"dense": QWEN + [SMALL] * TINY, "sparse": []}


@dataclass(frozen=True)
class Result:
    seconds: float
    tokens: int
    logprobs: np.ndarray
    loss: float
    grad_norm: float


def episode(rng: np.random.Generator, vocabulary: int, advantage: float) -> tuple[Sample, list[Sample]]:
    """The tree, and its calls."""
    context = rng.integers(vocabulary, size=CONTEXT, dtype=np.int32)
    turns = rng.integers(vocabulary, size=(CALLS, SAMPLED + REWRITTEN), dtype=np.int32)
    calls = [
        Sample.scoring(np.concatenate([context, *turns[:call, SAMPLED:]]), turns[call, :SAMPLED])
        for call in range(CALLS)
    ]
    starts = range(CONTEXT, TREE_TOKENS, SAMPLED + REWRITTEN)[:-1]
    branches = tuple(Branch(start + SAMPLED, start - 1) for start in starts)
    mask = np.tile(np.arange(SAMPLED + REWRITTEN) < SAMPLED, CALLS)
    tree = Sample(context, turns.flatten()[:-REWRITTEN], mask[:-REWRITTEN], branches=branches)
    columns = {"advantage": advantage, "sampler": 0.0}
    return tree.with_columns(**columns), [call.with_columns(**columns) for call in calls]


def compare(name: str) -> None:
    from nemo_rl.policy.trainer import Trainer

    overrides = [
        f"policy.max_total_sequence_length={TREE_TOKENS}",
        "policy.megatron_cfg={optimizer:{lr:0},empty_unused_memory_level:0}",  # both sides get the same weights
        "loss_fn={disable_ppo_ratio:true,use_importance_sampling_correction:false}",  # a ratio would always be 1
    ]
    config = load_config(RECIPE, [*MODELS[name], *overrides])
    plan, rng = make_plan(config, model=read_model(config.policy, use_published_sizes=True)), np.random.default_rng(0)
    trainer = Trainer(PolicySpec(config.policy, plan.model, plan.policy, None, 0, False), DEVICE, timedelta(minutes=5))
    episodes = [episode(rng, plan.model.architecture.vocab_size, advantage) for advantage in ADVANTAGES]

    def update(samples: list[Sample], packing: Packing) -> Result:
        start, loss = now(), Objective(config.loss_fn, len(episodes) * CALLS * SAMPLED, len(samples), 0)
        batches = pack_sequences(samples, packing, 1)[0].micro_batches()
        result, norm = trainer.forward_backward(batches, Sampling(), loss), trainer.step(1).grad_norm
        seconds, tokens = now() - start, sum(len(batch.tokens) for batch in batches)
        logprobs = np.concatenate([result.logprobs[index] for index in range(len(samples))])
        return Result(seconds, tokens, logprobs, result.statistics["loss"], norm)

    # Each side's first update compiles kernels. One more is enough for the side that takes many seconds.
    tree, *trees = (update([own for own, _ in episodes], Packing(TREE_TOKENS, None)) for _ in range(4))
    _, apart = (update([call for _, calls in episodes for call in calls], Packing(None, 2)) for _ in range(2))
    error, seconds = np.abs(tree.logprobs - apart.logprobs).mean(), median(own.seconds for own in trees)
    print(
        f"{name}: loss {tree.loss:.5f} and {apart.loss:.5f}, gradient norm {tree.grad_norm:.5f} and "
        f"{apart.grad_norm:.5f}; log-probabilities differ by {error:.2g}, against a spread of {tree.logprobs.std():.2g}"
    )
    assert error < (1e-4 if TINY else 0.15) * tree.logprobs.std()
    np.testing.assert_allclose(tree.loss, apart.loss, rtol=1e-5 if TINY else 2e-3)
    np.testing.assert_allclose(tree.grad_norm, apart.grad_norm, rtol=1e-4 if TINY else 0.03)
    in_tokens, in_time = 1 - tree.tokens / apart.tokens, 1 - seconds / apart.seconds
    print(
        f"  tokens: {tree.tokens:,} against {apart.tokens:,}, a saving of {in_tokens:.1%} "
        f"({apart.tokens / tree.tokens:.2f} times fewer)\n"
        f"  time: {seconds:.3f} s against {apart.seconds:.3f} s, a saving of {in_time:.1%} "
        f"({apart.seconds / seconds:.2f} times faster)\n"
        f"  {in_time / in_tokens:.1%} of the saving in tokens shows in the time (the target is 80%), "
        f"and the speed-up is {(1 - in_tokens) / (1 - in_time):.1%} of the tokens' ratio",
        flush=True,
    )


if __name__ == "__main__":
    restrict_connections(ClusterConfig())
    if not TINY:
        use_expandable_segments()
    import_megatron()
    dist.init_process_group("gloo" if TINY else "nccl", store=dist.HashStore(), rank=0, world_size=1)
    for model in OPTIONS.models:
        compare(model)
        free_memory()
    dist.destroy_process_group()
