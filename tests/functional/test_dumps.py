"""Runs that write rollout dumps, runs that read them, and `nemo-rl diagnose`."""

import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_rl.records.dump import read_dump
from tests.functional.test_resume import everything
from tests.support.one_process import failure, run, train, training
from tests.support.recipes import FP8, REPLAY, ROOT, SHORT, TINY, on_checkpoint, series

pytestmark = pytest.mark.slow

DUMPS = "grpo.rollout_dumps"
VARIED = [
    *REPLAY,
    *FP8,
    "grpo={max_num_steps:3,use_dynamic_sampling:true,batch_multiplier:1.5,overlong_filtering:false,val_period:0}",
    "loss_fn.reference_policy_kl_penalty=0.1",
    "policy={precision:bfloat16,train_global_batch_size:16,generation:{top_p:0.95}}",
]


def saving(folder):
    return f"checkpointing={{enabled:true,checkpoint_dir:'{folder}/saved'}}"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    train(folder, *VARIED, saving(folder), f"{DUMPS}.write_dir={folder}/dumps")
    return folder


def test_a_train_only_run_repeats_the_original_bit_for_bit_across_a_resume(original, tmp_path):
    for steps in (1, 99):
        overrides = [*VARIED, saving(tmp_path), f"{DUMPS}.read_dir={original}/dumps", f"grpo.max_num_steps={steps}"]
        train(tmp_path, *overrides, engine="faults:NeverStarts")
    expected, samples, tensors = everything(original)
    expected = [{name: value for name, value in row.items() if "refit" not in name} for row in expected]
    metrics, from_dumps, weights = everything(tmp_path)
    assert (metrics, weights) == (expected, tensors) and from_dumps.keys() == samples.keys()
    unknown = dict.fromkeys(("dataset", "row", "environment", "gold", "solved"))
    for name, text in samples.items():
        lines = [json.loads(line) | unknown for line in text.splitlines()]
        assert list(map(json.loads, from_dumps[name].splitlines())) == lines


def test_writing_dumps_changes_no_result(original, tmp_path):
    train(tmp_path, *VARIED, saving(tmp_path))
    assert everything(tmp_path) == everything(original)


def test_a_generate_only_run_writes_what_the_first_step_would_and_keeps_earlier_dumps(original, tmp_path):
    shutil.copytree(original / "dumps", tmp_path / "dumps")
    run(*training(tmp_path, *SHORT, *VARIED, f"{DUMPS}={{generate_only:true,write_dir:'{tmp_path}/dumps'}}"))
    columns = ["prompt", "response", "logprobs", "reward", "routes", "trained"]
    ours, theirs = (pq.read_table(own / "dumps" / "step_1.parquet", columns=columns) for own in (tmp_path, original))
    assert ours.equals(theirs) and len(list(tmp_path.glob("dumps/earlier_001/step_*"))) == 3
    assert "lacks the trainer's log-probabilities" in run("diagnose", tmp_path / "dumps", status=2).stderr

    train(tmp_path, *VARIED, f"{DUMPS}={{read_dir:'{tmp_path}/dumps',write_dir:'{tmp_path}/scored'}}")
    assert "up to 2 step(s) older" in run("diagnose", tmp_path / "scored").stdout


def test_diagnose_gives_the_error_that_the_run_logged_with_and_without_replay(original):
    report = json.loads(run("diagnose", original / "dumps" / "step_1.parquet", "--json").stdout)
    metrics = json.loads((original / "metrics.jsonl").read_text().splitlines()[0])
    whole = report["all"]
    assert (
        whole["tokens"]
        == metrics["train/global_valid_toks"]
        == sum(b["tokens"] for b in report["by_position"].values())
    )
    assert whole["error"] < metrics["train/token_mult_prob_error"] - 1 < 1.3 * whole["error"]
    assert whole["error_without_replay"] != whole["error"] and "Replay removes" in report["findings"][0]


def diagnosis_after(errors):
    return run("diagnose", re.search(r"nemo-rl diagnose (\S+)", errors)[1]).stdout


def test_a_run_that_the_guard_stops_leaves_a_dump_that_points_at_the_indexer(tmp_path, checkpoints):
    overrides = [*on_checkpoint(checkpoints["glm5.2"]), "env.letters.reward=nemo_rl.environments.toy.coin_flip"]
    overrides += ["+policy.hf_config_overrides.index_topk=64", "policy.max_total_sequence_length=90"]
    overrides += ["policy.generation={max_new_tokens:60,guard:{max_probe_error:9,max_logprob_error:0.01}}"]
    text = diagnosis_after(failure(tmp_path, *overrides, engine="faults:SelectsOtherKeys"))
    assert "beyond index_topk: the two select other keys" in text and "without replay" not in text


def test_a_bias_on_one_token_is_named(tmp_path):
    text = diagnosis_after(failure(tmp_path, engine="faults:MisreportsAToken"))
    assert re.search(r"Token 4 '\w' is .* has 100% of the error", text)


def test_a_dump_of_format_1_trains(tmp_path):
    metrics = train(tmp_path, *REPLAY, f"{DUMPS}.read_dir={ROOT}/tests/fixtures/dump_format_1")
    assert series(metrics, "step") == [1] and metrics[0]["train/token_mult_prob_error"] < 1.001


def rewritten(path, change):
    table = pq.read_table(path)
    pq.write_table(change(table), path)


def of_a_later_release(table):
    ((key, text),) = table.schema.metadata.items()
    return table.replace_schema_metadata({key: json.dumps(json.loads(text) | {"format_version": 4})})


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-50]), "cannot be read as a rollout dump"),
        (lambda path: path.write_bytes(path.read_bytes()[:40] + b"rot" + path.read_bytes()[43:]), "cannot be read"),
        (lambda path: pq.write_table(pa.table({"a": [1]}), path), "is not a rollout dump"),
        (lambda path: rewritten(path, lambda table: table.drop_columns("written")), "cannot be read"),
        (lambda path: rewritten(path, lambda table: table.slice(0, 0)), "no rollouts"),
        (lambda path: rewritten(path, of_a_later_release), "has format 4"),
        (lambda path: path.unlink(), "holds no step_N.parquet"),
    ],
)
def test_a_bad_dump_gets_one_message(original, tmp_path, damage, expected):
    damage(shutil.copy(original / "dumps" / "step_1.parquet", tmp_path / "step_1.parquet"))
    assert expected in run("diagnose", tmp_path, status=2).stderr


def test_dumps_that_do_not_fit_the_recipe_are_refused(original, tmp_path):
    assert "was sampled with" in failure(tmp_path, f"{DUMPS}.read_dir={original}/dumps", status=2)
    reading = [*VARIED, f"{DUMPS}.read_dir={original}/dumps"]
    assert "has a sequence of 3" in failure(tmp_path, *reading, "policy.max_total_sequence_length=28", status=2)
    assert "holds no routes" in failure(tmp_path, *reading, "+policy.hf_config_overrides.n_routed_experts=2", status=2)
    assert "no longer those of the run" in failure(tmp_path, *reading, "policy.megatron_cfg.optimizer.lr=0.1")
    (shutil.copytree(original / "dumps", tmp_path / "gap") / "step_2.parquet").unlink()
    assert "none of step 2" in failure(tmp_path, *VARIED, f"{DUMPS}.read_dir={tmp_path}/gap", status=2)
    train(tmp_path, f"{DUMPS}={{write_dir:'{tmp_path}/dumps',with_trainer_logprobs:false}}", recipe=TINY)
    assert read_dump(tmp_path / "dumps" / "step_2.parquet")[1][0].trainer_logprobs is None
    assert "holds no routes" in failure(tmp_path, f"{DUMPS}.read_dir={tmp_path}/dumps", *REPLAY, status=2)


BRANCHING = [
    *REPLAY,
    "env.letters={reward:null,function:tests.support.branching_agent.agent,num_workers:1,max_failure_rate:0.9}",
    "grpo={max_num_steps:1,num_prompts_per_step:4,num_generations_per_prompt:2,val_period:0}",
    "policy={max_total_sequence_length:56,generation:{max_new_tokens:4}}",
]


def test_an_agents_trees_train_again_from_their_dump_and_diagnose_shows_them(tmp_path):
    (first,) = train(tmp_path / "first", *BRANCHING, f"{DUMPS}.write_dir={tmp_path}/dumps")
    (again,) = train(tmp_path / "again", *BRANCHING, f"{DUMPS}.read_dir={tmp_path}/dumps", engine="faults:NeverStarts")
    names = "grad_norm loss token_mult_prob_error calls_per_sample agent_crashes"
    assert all(again[f"train/{name}"] == first[f"train/{name}"] != 0 for name in names.split())
    rows = read_dump(tmp_path / "dumps/step_1.parquet")[1]
    assert max(len(row.positions) for row in rows) > 56  # the limit is on a path
    assert min(len(row.trajectory.response) for row in rows) == 0
    report = json.loads(run("diagnose", tmp_path / "dumps", "--json").stdout)
    assert report["findings"] == ["Sampler and trainer agree."] and "beyond index_topk" in report["by_attention"]
    assert {"message 3 (user) differs", "message 2 is an edited reply"} <= report["branch_reasons"].keys()
