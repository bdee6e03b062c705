import json
import math
import random

import numpy as np
import pytest
from typer.testing import CliRunner

from benchmarks.time_model import rows
from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.verdict import judge
from nemo_rl.cli.main import app
from nemo_rl.data.packing import pack_sequences
from nemo_rl.errors import UserError
from nemo_rl.planning.flops import Flops
from nemo_rl.planning.hardware import GPUS
from nemo_rl.planning.plan import make_plan
from nemo_rl.planning.timing.rates import PRODUCTS
from nemo_rl.planning.timing.step import step_time
from nemo_rl.planning.timing.work import SampleLengths, Work
from nemo_rl.policy.flops import FlopCounter
from nemo_rl.policy.group import packing_of
from nemo_rl.records.trajectory import Sample
from tests.support.recipes import FLAGSHIP, megatron, tiny

MINI = "grpo-glm5.2-mini-1n1g-megatron"


def predicted(recipe, *overrides, gpu="H200"):
    verdict = judge(Subject(recipe, overrides), GPUS[gpu])
    assert verdict.ok, verdict.diagnosis.errors
    config, plan = verdict.diagnosis.recipe.config, verdict.diagnosis.plan
    return step_time(config, plan, GPUS[gpu], verdict.resources.memory, SampleLengths.of(config))


def test_predictions_are_within_a_fifth_of_the_recorded_times():
    assert {row.work: row for row in rows() if abs(row.predicted / row.measured - 1) > 0.2} == {}


@pytest.mark.parametrize("seed", range(12))
def test_the_work_is_what_packing_makes_and_a_run_counts(seed):
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    lengths, group = SampleLengths(draw.randint(20, 40), draw.randint(1, 8)), draw.choice([2, 4, 8])
    room = draw.choice([1, 2, 4]) * (lengths.prompt + draw.choice([group // 2, group]) * lengths.response)
    longest = [f"policy={{max_total_sequence_length:{lengths.total},generation:{{max_new_tokens:{lengths.response}}}}}"]
    config = tiny(*longest, f"policy.sequence_packing.train_mb_tokens={room}")
    prompts = [np.r_[n, rng.integers(200, size=lengths.prompt - 1)].astype(np.int32) for n in range(8)]
    samples = [Sample.scoring(own, np.full(lengths.response, n, np.int32)) for own in prompts for n in range(group)]
    batches = pack_sequences(samples, packing_of(config.policy, True, 1), 1)[0].micro_batches()

    work, model = Work.of(config.policy, lengths, len(samples), group, 1, training=True), make_plan(config).model
    assert work.micro_batches == len(batches)
    counted = sum(map(FlopCounter(model).count, batches))
    expected = work.micro_batches * Flops(model).of_training(work.tokens, work.labels, work.keys)
    assert expected == pytest.approx(counted, rel=0.1)


@pytest.mark.parametrize(
    "recipe", [FLAGSHIP, "grpo-glm5.2-1n8g-megatron-qlora", "grpo-smollm2-135m-1n1g-megatron", "sft"]
)
def test_a_step_is_its_phases(recipe):
    time = predicted(recipe)
    assert all(0 < seconds < math.inf for seconds in time.phases.values())
    assert time.seconds == pytest.approx(sum(time.phases.values())) and 0 < time.mfu < PRODUCTS
    assert ("all communication between GPUs" in time.extrapolated) == (recipe == FLAGSHIP or "1n8g" in recipe)


def test_settings_move_the_phase_that_they_belong_to():
    usual = predicted(MINI).phases
    assert predicted(MINI, *megatron(activation_checkpointing="false")).phases["training"] < usual["training"]
    assert predicted(MINI, gpu="A100").phases["training"] > 2 * usual["training"]
    assert "log-probabilities" not in usual
    with_kl = predicted(MINI, "loss_fn.reference_policy_kl_penalty=0.1").phases
    assert 0.2 < with_kl["log-probabilities"] / usual["training"] < 0.4


@pytest.mark.parametrize(
    ("slower", "faster"),
    [
        ("distributed_data_parallel_config.overlap_grad_reduce=false", "moe_dispatch_chunks=2"),
        ("moe_dispatch_chunks=1", "moe_dispatch_chunks=2"),
    ],
)
def test_overlap_shortens_the_flagships_training(slower, faster):
    times = [predicted(FLAGSHIP, f"policy.megatron_cfg.{own}").phases["training"] for own in (slower, faster)]
    assert times[0] > times[1]


def test_interleaving_shortens_a_pipelines_idle_time():
    def training(**layout):
        return predicted("sft", "cluster.gpus_per_node=2", *megatron(tp=1, pp=2, **layout)).phases["training"]

    assert training(virtual_pipeline_model_parallel_size=2) < training()


def test_asynchronous_rollouts_hide_the_shorter_side():
    apart = "policy.generation.colocated={enabled:false,resources:{gpus_per_node:1}}", "cluster.gpus_per_node=2"
    time = predicted(MINI, *apart, "policy.generation.backend=vllm", "grpo.async_grpo.enabled=true")
    assert time.seconds == pytest.approx(max(time.phases["generation"], time.phases["training"]) + time.phases["refit"])


def test_lengths_are_the_users_and_must_fit():
    def check(*options):
        return CliRunner().invoke(app, ["check", "--config", FLAGSHIP, *options])

    given = json.loads(check("--json", "--prompt-tokens=100", "--response-tokens=300").stdout)["step_time"]
    assert given["lengths"] == {"prompt": 100, "response": 300}
    assert given["seconds"] < json.loads(check("--json").stdout)["step_time"]["seconds"] / 4
    assert "prompts of 48 tokens and responses of 2,000" in check("--response-tokens=2000").stdout
    error = check("--prompt-tokens=2048").exception
    assert isinstance(error, UserError) and "2,048 tokens in all" in str(error)
