"""EAGLE-3 drafts in real vLLM on the CPU."""

import shutil

import pytest

from nemo_rl.models.families import FAMILIES
from nemo_rl.planning.drafts import WITHOUT_EAGLE
from tests.functional.test_vllm import INTERPRETED, VLLM
from tests.support.eagle import drafting, write_draft
from tests.support.models import as_token_pairs
from tests.support.recipes import REPLAY, broken, failure, lora, megatron, on_checkpoint, read_metrics, run, series

pytestmark = [pytest.mark.vllm, pytest.mark.nightly]
SLEEPING = "policy.generation.colocated.offload_engine=everything"


def command(engine, checkpoint, folder, own_head, *overrides):
    policy = as_token_pairs(shutil.copytree(checkpoint, folder / "model"))
    draft = drafting(write_draft(folder / "draft", policy, own_head))
    settings = [*VLLM, *INTERPRETED, *on_checkpoint(policy), *megatron(**{"optimizer.lr": 1e-6}), draft, SLEEPING]
    return broken(engine, folder, *settings, "grpo.max_num_steps=2", *overrides)


@pytest.mark.parametrize(
    ("engine", "family", "own_head", "overrides"),
    [
        ("SleepsAsOnAGpu", "vllm-dense", False, []),
        ("SleepsAsOnAGpu", "vllm-qwen3-moe", True, [*REPLAY, "policy.generation.top_k=20"]),
        ("VllmEngine", "vllm-dense", False, lora()),
    ],
    ids=["the policy's head", "its own head, with replays", "lora"],
)
def test_drafts_are_accepted_after_refits_and_sleep_and_change_no_log_probability(
    checkpoints, tmp_path, engine, family, own_head, overrides
):
    result = run(command(f"sleeping_drafts:{engine}", checkpoints[family], tmp_path, own_head, *overrides))
    assert result.returncode == 0, result.stdout + result.stderr
    metrics = read_metrics(tmp_path)
    print(accepted := series(metrics, "train/draft_acceptance_rate"))
    assert len(accepted) == 2 and min(accepted) > 0.3  # 1 in 288 by chance
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.001
    assert not any(series(metrics, "train/router_replay/rerouted_share"))


def test_a_draft_that_is_lost_in_a_sleep_stops_the_run(checkpoints, tmp_path):
    errors = failure(command("sleeping_drafts:LosesItsDraft", checkpoints["vllm-dense"], tmp_path, False))
    assert "engine 0" in errors and "its EAGLE draft has changed" in errors


def test_check_knows_the_families_that_take_no_draft():
    from vllm import ModelRegistry
    from vllm.model_executor.models.interfaces import supports_eagle3

    names = {name for name, _ in FAMILIES.values()}
    unable = {name for name in names if not supports_eagle3(ModelRegistry.models[name].load_model_cls())}
    assert unable == set(WITHOUT_EAGLE)
