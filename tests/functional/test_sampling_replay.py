"""Kept sets from both engines, and in whole runs."""

import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from nemo_rl.errors import UserError
from nemo_rl.models.model import read_model
from nemo_rl.planning.features import kept_set_advice
from nemo_rl.records.dump import read_dump
from nemo_rl.records.sampling import Request, Sampling
from nemo_rl.rollout.dumped_replay import check_replay
from tests.functional.test_vllm import VLLM
from tests.support import one_process
from tests.support.agent_runs import mix_of
from tests.support.distillation import distillation
from tests.support.engines import embedded_engine
from tests.support.kept_sets import check_kept_sets
from tests.support.miniatures import miniature
from tests.support.models import VOCAB, as_token_pairs, load_reference, write_checkpoint
from tests.support.recipes import FP8, ROOT, SHORT, TINY, on_checkpoint, read_metrics, series, tiny, train
from tests.unit.generation.test_embedded import REQUESTS, generate

DUMPS = "grpo.rollout_dumps"
LIMIT = "policy.sampling_replay.max_kept_tokens"


def sizes_in(path, folder, limit, tolerance=1e-4):
    """After checking each set of a first step's dump."""
    (header, rows), model = read_dump(path), load_reference(folder)
    sampling = Sampling(**header.sampling)
    return np.concatenate(
        [
            check_kept_sets(model, t.prompt, t.response, t.logprobs, t.replay.kept_sets, sampling, limit, tolerance)
            for t in (row.trajectory for row in rows)
        ]
    )


@pytest.mark.parametrize("sampling", [Sampling(0.8, top_k=7), Sampling(0.3, 0.8), Sampling(0.5, 0.7, 30)])
def test_the_embedded_engine_returns_the_sets_that_it_sampled_from(checkpoints, sampling):
    engine = embedded_engine(checkpoints["llama"], replay_kinds=("kept_sets",), max_kept_tokens=20)
    requests = [Request(own.prompt, own.seed, own.max_new_tokens, sampling) for own in REQUESTS]
    model, sizes = load_reference(checkpoints["llama"]), []
    for request, own in zip(requests, generate(engine, requests), strict=True):
        sizes += list(
            check_kept_sets(model, request.prompt, own.tokens, own.logprobs, own.replay.kept_sets, sampling, 20)
        )
    assert max(sizes) > 1 and (0 in sizes) == (sampling.top_k is None)


@pytest.mark.parametrize(
    ("overrides", "records", "warning"),
    [
        ([], False, None),
        (["policy.generation.top_p=0.9"], True, None),
        (["policy.generation.top_k=1024"], True, None),
        (["policy.generation.top_k=1025"], False, "top_k is above"),
        (["policy.generation={top_k:1025,top_p:0.9}"], True, None),
        (["policy.generation.top_k=1025", "policy.sampling_replay.enabled=false"], False, None),
        (["policy.generation.top_k=9", "policy.sampling_replay.enabled=false"], False, None),
        (
            [*VLLM, "policy.generation.top_k=9", "+policy.generation.vllm_kwargs.logits_processors=[a.b]"],
            False,
            "logits_p",
        ),
    ],
)
def test_sets_are_recorded_by_default_and_check_says_where_they_cannot_be(overrides, records, warning):
    policy = tiny(*overrides).policy
    assert ("kept_sets" in policy.replay_kinds) == records
    assert [warning in problem.cause for problem in kept_set_advice(policy)] == [True] * bool(warning)


@pytest.mark.slow
def test_replay_takes_the_nucleus_out_of_the_mismatch_of_fp8_rollouts(checkpoints, tmp_path):
    overrides = [*on_checkpoint(checkpoints["llama"]), *FP8, "policy.generation={temperature:0.2,top_p:0.7}"]
    overrides += ["loss_fn.reference_policy_kl_penalty=0.1"]  # so that the update skips no response
    metrics = one_process.train(tmp_path, *overrides, "grpo.max_num_steps=1", f"{DUMPS}.write_dir={tmp_path}/dumps")
    rows = read_dump(tmp_path / "dumps/step_1.parquet")[1]
    own, replayed = (
        np.concatenate([abs(getattr(row, column) - row.trajectory.logprobs) for row in rows])
        for column in ("trainer_logprobs", "replayed_logprobs")
    )
    assert replayed.mean() < 0.95 * own.mean()
    assert series(metrics, "train/token_mult_prob_error") == pytest.approx([np.exp(replayed).mean()], rel=1e-4)


INDEXER = "policy.indexer_replay.enabled=true"
ASYNC = ["grpo.async_grpo.enabled=true", "policy.generation.colocated.enabled=false"]


@pytest.mark.nightly
@pytest.mark.parametrize("kind", ["turns", "agents", "ppo", "distillation"])
def test_each_kind_of_run_trains_over_kept_sets_and_again_from_its_dumps(checkpoints, tmp_path, kind):
    chatter = ["env.letters={reward:null,step:tests.support.rewards.chatter}", "grpo.max_rollout_turns=3"]
    teacher = {
        "teacher_model_by_agent_name": f"{{letters:'{checkpoints['qwen2']}'}}",
        "default_teacher_cfg": "{tokenizer_name:bytes}",
    }
    recipe, overrides = {
        "turns": (TINY, [*chatter, *ASYNC, INDEXER, "policy.max_total_sequence_length=200"]),
        "agents": (TINY, [*mix_of(tmp_path, VOCAB, ["chat_completions"]), *ASYNC, INDEXER]),
        "ppo": (TINY.replace("grpo", "ppo"), []),
        "distillation": (TINY, distillation(enabled=True, **teacher)),
    }[kind]
    section = "ppo" if kind == "ppo" else "grpo"
    overrides += [*on_checkpoint(checkpoints["glm5.2"]), "policy.generation={temperature:0.3,top_p:0.8}", f"{LIMIT}=20"]
    overrides += [*(own.replace("grpo", section) for own in SHORT), "policy.megatron_cfg.optimizer.lr=1e-6"]
    for name in ("write", "read"):
        dumps = f"{section}.rollout_dumps.{name}_dir={tmp_path}/dumps"
        one_process.run(*one_process.training(tmp_path / name, *overrides, dumps, recipe=recipe))
    first, again = read_metrics(tmp_path / "write"), read_metrics(tmp_path / "read")
    assert series(first, "train/token_mult_prob_error")[0] < 1.001
    for name in ("train/loss", "train/grad_norm", "train/sampling_replay/recomputed_share"):
        assert series(again, name) == pytest.approx(series(first, name), rel=1e-4, abs=1e-7)
    assert 0 < series(first, "train/sampling_replay/recomputed_share")[0] < 1


FORMAT_3 = [f"{DUMPS}.read_dir={ROOT}/tests/fixtures/dump_format_3", "policy.generation={top_p:0.9,temperature:0.4}"]


@pytest.mark.slow
def test_a_dump_of_format_3_trains(tmp_path):
    (step,) = one_process.train(tmp_path, *FORMAT_3, INDEXER)
    assert step["train/token_mult_prob_error"] < 1.001 and step["train/indexer_replay/reselected_share"] == 0
    assert 0 < step["train/sampling_replay/recomputed_share"] < 1


def test_choices_of_another_model_are_refused():
    header, rows = read_dump(path := ROOT / "tests/fixtures/dump_format_3/step_1.parquet")
    policy = tiny(*FORMAT_3, INDEXER).policy
    model = read_model(policy).architecture

    def with_indexer(**changes):
        return replace(model, attention=replace(model.attention, indexer=replace(model.indexer, **changes)))

    check_replay(path, header, rows, policy, model)
    for other in (with_indexer(top_k=8), with_indexer(layers=frozenset([0]))):
        with pytest.raises(UserError, match="holds no selections of this model"):
            check_replay(path, header, rows, policy, other)
    with pytest.raises(UserError, match="do not fit this model"):
        check_replay(path, header, rows, policy, replace(model, vocab_size=3))


@pytest.mark.slow
def test_dumps_without_kept_sets_still_train_with_a_warning(tmp_path):
    table = pq.read_table(ROOT / "tests/fixtures/dump_format_1/step_1.parquet")
    header = json.loads(table.schema.metadata[b"nemo_rl.rollouts"])
    header["sampling"]["top_k"] = 1000  # more than the vocabulary, so these are its samples too
    pq.write_table(table.replace_schema_metadata({"nemo_rl.rollouts": json.dumps(header)}), tmp_path / "step_1.parquet")
    overrides = [*SHORT, f"{DUMPS}.read_dir={tmp_path}", "policy.generation.top_k=1000"]
    result = one_process.run(*one_process.training(tmp_path / "logs", *overrides))
    assert "hold no kept sets" in result.stdout + result.stderr
    assert series(read_metrics(tmp_path / "logs"), "train/grad_norm")[0] > 0


VLLM_CASES = {
    "top-p": ["policy.generation={temperature:0.3,top_p:0.8}"],
    "stop strings": ["policy.generation={temperature:0.3,top_p:0.8,stop_strings:[a,e,b,c]}"],
    "stages": [
        "policy.generation={temperature:0.3,top_p:0.8,vllm_cfg:{pipeline_parallel_size:2}}",
        "cluster.cpu_ranks=2",
    ],
    "in flight": [
        "policy.generation={temperature:0.3,top_p:0.8}",
        *ASYNC,
        "grpo.async_grpo.in_flight_weight_updates=true",
    ],
}


@pytest.mark.vllm
@pytest.mark.nightly
@pytest.mark.parametrize("case", VLLM_CASES)
def test_vllm_returns_the_sets_that_it_sampled_from_and_validates_greedily(checkpoints, tmp_path, case):
    folder = checkpoints["vllm-dense"]
    overrides = [*on_checkpoint(folder), *VLLM_CASES[case], f"{LIMIT}=20", f"{DUMPS}.write_dir={tmp_path}/dumps"]
    overrides += ["grpo={max_num_steps:1,val_at_end:true,max_val_samples:2}", "policy.generation.val_temperature=0"]
    metrics = train(tmp_path, *SHORT, *VLLM, *overrides)
    sizes = sizes_in(tmp_path / "dumps/step_1.parquet", folder, 20)
    assert sizes.max() > 1 and 0 in sizes and series(metrics, "validation/reward")
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.001


@pytest.mark.gpu
def test_vllm_on_a_gpu_returns_sets_for_top_p_alone_and_validates_greedily(checkpoints, tmp_path):
    folder = checkpoints["vllm-dense"]
    overrides = [*VLLM, *on_checkpoint(folder), *VLLM_CASES["top-p"], f"{LIMIT}=20", "cluster.gpus_per_node=1"]
    overrides += ["grpo={max_num_steps:1,val_at_end:true,max_val_samples:2}", "policy.generation.val_temperature=0"]
    overrides += ["policy.generation.vllm_cfg.gpu_memory_utilization=0.03", f"{DUMPS}.write_dir={tmp_path}/dumps"]
    metrics = train(tmp_path, *SHORT, *overrides)
    sizes = sizes_in(tmp_path / "dumps/step_1.parquet", folder, 20, tolerance=0.02)  # attention multiplies in TF32
    assert sizes.max() > 1 and 0 in sizes and series(metrics, "validation/reward")


@pytest.mark.gpu
def test_drafts_on_a_gpu_have_their_sets(tmp_path):
    changes = {
        "policy.generation.vllm_kwargs.speculative_config": {"method": "mtp", "num_speculative_tokens": 1},
        "policy.generation.vllm_cfg.enforce_eager": True,
        "policy.generation.top_k": 5,
        "policy.megatron_cfg.optimizer.lr": 1e-6,
    }
    recipe = miniature("grpo-glm4.7-flash-1n8g-megatron", tmp_path, changes)
    write_checkpoint(json.loads((tmp_path / "model/config.json").read_text()), tmp_path / "pairs")
    metrics = train(tmp_path / "logs", *on_checkpoint(as_token_pairs(tmp_path / "pairs")), recipe=recipe)
    assert min(series(metrics, "train/draft_acceptance_rate")) > 0.5
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.03
    assert min(series(metrics, "train/sampling_replay/mean_kept_tokens")) >= 5  # ties are kept
