"""What leaves a shared GPU, and what an engine is told to take of it."""

import random
from dataclasses import replace

import pytest

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.planning.hardware import GIB, GPUS, USABLE
from nemo_rl.planning.memory import Offload
from nemo_rl.planning.offload import plan_memory
from tests.support.recipes import FLAGSHIP, TINY

MINI = ["grpo-glm5.2-mini-1n1g-megatron", "policy.generation.backend=vllm"]
KWARGS, COLOCATED = "+policy.generation.vllm_kwargs", "policy.generation.colocated"
LARGE_CACHE = f"{KWARGS}.kv_cache_memory_bytes={40 * GIB}"
LEVELS = ["nothing", "cache", "everything"]


def memory(recipe, *overrides, free=139):
    found = Subject(recipe, overrides).diagnose()
    return plan_memory(found.recipe.config, found.plan, replace(GPUS["H200"], taken=(139 - free) * GIB))


@pytest.mark.parametrize(
    ("recipe", "free", "expected"),
    [
        (MINI, 139, Offload(0, False, "nothing")),
        ([*MINI, LARGE_CACHE], 116, Offload(0, False, "cache")),
        (MINI, 77, Offload(0, False, "everything")),
        (MINI, 0, Offload(1, True, "everything")),
        ([*MINI, f"{COLOCATED}={{offload_policy:true,offload_engine:cache}}"], 139, Offload(1, True, "cache")),
        ([*MINI, f"{COLOCATED}.offload_policy=false"], 0, Offload(0, False, "everything")),
        ([TINY], 139, Offload(0, False, "everything")),
        (["grpo-glm5.2-72n8g-megatron-async"], 0, Offload()),
    ],
)
def test_only_what_must_move_does(recipe, free, expected):
    assert memory(*recipe, free=free).offload == expected


@pytest.mark.parametrize("seed", range(6))
def test_with_less_room_more_moves_and_the_plan_fits_whenever_any_would(seed):
    rng, before = random.Random(seed), Offload(engine="nothing")
    recipe = [*rng.choice([MINI, ["grpo-glm5.2-mini-1n1g-megatron-lora", MINI[1]]])]
    recipe.append(f"{KWARGS}.kv_cache_memory_bytes={rng.randint(1, 70) * GIB}")
    least = memory(*recipe, free=0).peak
    for free in sorted(rng.sample(range(20, 140), 6), reverse=True):
        own = memory(*recipe, free=free)
        assert own.peak <= max(USABLE * free * GIB, least)
        assert own.offload.optimizer >= before.optimizer and own.offload.weights >= before.weights
        assert LEVELS.index(own.offload.engine) >= LEVELS.index(before.engine)
        if 0 < own.offload.optimizer < 1:  # and no more of it than is needed
            assert sum(own.stages[0].phases["generation"].values()) > USABLE * free * GIB - 0.5 * GIB
        assert (own.node["offloaded policy"] > 0) == own.offload.moves_policy
        before = own.offload


def test_an_engine_runs_a_whole_step_at_once_with_a_cache_that_holds_it_and_little_more():
    engine = memory("grpo_math_1B").engine
    assert (engine.limits.sequences, engine.limits.batched_tokens) == (512, 8192)
    assert 512 * 512 <= engine.cache_tokens < 1.5 * 512 * 512
    assert engine.limits.cache_bytes == int(engine.parts["KV cache"]) and engine.limits.share_of_gpu < 0.2


def test_a_cache_that_a_step_would_overfill_is_left_to_vllm():
    limits = memory("grpo_math_1B", "policy.max_total_sequence_length=32768").engine.limits
    assert (limits.cache_bytes, limits.share_of_gpu) == (None, 0.6)


def test_the_recipes_own_limits_stand():
    limits = memory(*MINI, f"{KWARGS}={{max_num_batched_tokens:64,kv_cache_memory_bytes:999999}}").engine.limits
    assert (limits.sequences, limits.batched_tokens, limits.cache_bytes) == (64, 64, 999_999)


def test_data_parallel_engines_hold_their_dense_and_shared_mlps_whole():
    """75 shared experts and 3 dense MLPs, of which TP 32 would keep a 32nd."""
    alone, data_parallel = (
        memory(FLAGSHIP, f"policy.generation.vllm_cfg.expert_parallel_size={size}").engine.parts["engine weights"]
        for size in (32, 64)
    )
    experts, mlps = 75 * 256 * 3 * 6144 * 2048 * 2, 3 * 6144 * (75 * 2048 + 3 * 12_288) * 2
    assert data_parallel - alone == pytest.approx(mlps * 31 / 32 - experts / 64)
