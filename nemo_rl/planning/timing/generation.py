"""The time in which the fullest engine generates its share of a step."""

import math

from nemo_rl.config import Config
from nemo_rl.planning.engine_memory import EngineMemory
from nemo_rl.planning.flops import Flops
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.timing import rates
from nemo_rl.planning.timing.rates import Rates
from nemo_rl.planning.timing.work import SampleLengths, Work

_DECODING_MEMORY = 0.7  # assumed: the share of the usual rate at which small kernels read weights and the cache


def generation_seconds(
    config: Config, plan: Plan, flops: Flops, engine: EngineMemory, lengths: SampleLengths, timed: Rates
) -> float:
    """A group stays on one engine, which computes its prompt once. What does not fit in the cache waits its turn."""
    assert engine.limits
    group, ranks = config.online.num_generations_per_prompt, plan.engines.engine_ranks
    groups = math.ceil(config.online.num_prompts_per_step / plan.engines.replicas / plan.engines.data_parallel_size)
    fitting = engine.cache_tokens / (lengths.prompt / group + lengths.response)
    rounds = math.ceil(groups * group / max(1, min(fitting, engine.limits.sequences)))
    prompts = Work(lengths, 1, groups, 0)
    prefill = timed.of_products(flops.of_training(prompts.tokens, 0, prompts.keys) / flops.per_weight * 2 / ranks)
    decoding = _decoding_step(config, plan, flops, engine, Work(lengths, 1, 0, groups * group / rounds), timed)
    return prefill + rounds * lengths.response * decoding


def _decoding_step(config: Config, plan: Plan, flops: Flops, engine: EngineMemory, work: Work, timed: Rates) -> float:
    """The scheduler runs beside the device, which reads the weights and each sequence's keys."""
    shape, vllm, sequences = plan.model.architecture, config.policy.generation.vllm_cfg, work.responses
    tensor, stages = vllm.tensor_parallel_size, vllm.pipeline_parallel_size
    weights = engine.parts["engine weights"] * stages
    if experts := shape.experts:  # those that no token chose are not read
        routed = experts.count * sum(layer.expert for layer in flops.layers)
        choices = sequences * plan.engines.data_parallel_size
        weights *= 1 - routed / plan.model.parameters * (1 - experts.per_token / experts.count) ** choices
    attending = [layer.most_keys for layer in flops.layers if layer.per_key]
    keys = sum(map(work.keys, attending)) / max(1, len(attending)) / work.lengths.response
    cache = keys * stages * engine.parts["KV cache"] / max(1, engine.cache_tokens)
    products = timed.of_products(2 * sequences * (sum(layer.used for layer in flops.layers) + flops.head) / tensor)
    states = timed.item_bytes * shape.hidden_size * sequences
    exchanging = 2 * shape.num_layers * timed.of_collective(2 * states, tensor, tensor)
    if shape.experts and plan.engines.data_parallel_size > 1:
        ranks, gathered = vllm.expert_parallel_size, states * plan.engines.data_parallel_size / tensor
        exchanging += 2 * len(shape.routed_layers) * timed.of_collective(gathered, ranks, ranks)
    on_device = max(timed.of_memory(weights + cache) / _DECODING_MEMORY, products) + exchanging
    launching = vllm.enforce_eager * shape.num_layers * rates.EAGER_LAYER
    return max(on_device, rates.SCHEDULING + rates.SCHEDULING_EACH * sequences + launching)
