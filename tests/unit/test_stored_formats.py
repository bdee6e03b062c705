"""What commit 5941f7d stored opens whole, and today's files have exactly the keys that are written out here.

A failure means that a stored format has changed. Undo that, or raise the format's version and keep reading the old one.
"""

import gzip
import json
import shutil
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from typer.testing import CliRunner

from nemo_rl.checkpointing.checkpoint import FIRST_MOMENT, SECOND_MOMENT
from nemo_rl.checkpointing.export import export_adapter
from nemo_rl.checkpointing.peft import find_adapter, read_factor
from nemo_rl.checkpointing.store import find_checkpoint
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.cli.main import app
from nemo_rl.config import load_config
from nemo_rl.models.lora import Lora
from nemo_rl.models.model import read_model
from nemo_rl.records.dump import read_dump, write_dump
from nemo_rl.server.checkpoints import EXTERNAL, SAMPLER, STATE, AdapterCheckpoints, Address
from nemo_rl.tracking import history
from nemo_rl.tracking.digest import read_digest
from nemo_rl.tracking.identity import Identity
from nemo_rl.tracking.samples import read_samples, write_samples
from nemo_rl.tracking.status import read_status
from tests.support import one_process
from tests.support.history import read_history
from tests.support.recipes import ROOT, read_metrics
from tests.unit.dashboard.nights import dashboard

RUN, ADAPTERS = ROOT / "tests/fixtures/run_format_1", ROOT / "tests/fixtures/adapters_format_1"
CHECKPOINTS = {"full": RUN / "saved", "lora": ADAPTERS / "run"}
O_PROJ, KV_B_PROJ = "model.layers.0.self_attn.o_proj", "model.layers.0.self_attn.kv_b_proj"
LORA = Lora(rank=2, alpha=32, shared_outer=False, targets=frozenset({O_PROJ, KV_B_PROJ}))
SERVER_RUN = "0" * 32 + ":train:0"
SAMPLE_KEYS_OF_FORMAT_2 = {
    *("dataset", "row", "environment", "gold", "advantage", "passed_over"),
    *("length", "solved", "error", "messages", "extras"),
}


def read_json(path):
    return json.loads(path.read_bytes())


def read_lines(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def tensors_in(folder):
    stored = StoredTensors(folder)
    return {key: stored.read(key) for key in stored.blocks}


def read_with_torch(folder):
    metadata = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    described = {key: entry for key, entry in metadata.items() if isinstance(entry, dcp.TensorStorageMetadata)}
    tensors = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in described.items()}
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors


def factors_in(peft_folder):
    tensors = load_file(peft_folder / "adapter_model.safetensors")
    assert all(tensor.any() for tensor in tensors.values())
    return {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """By kind of checkpoint, the folder of a run that went on from it for one step."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in CHECKPOINTS}
    shutil.copytree(RUN / "log_dir", folders["full"], dirs_exist_ok=True)
    for kind, folder in folders.items():
        saved = shutil.copytree(CHECKPOINTS[kind], folder / "saved")
        overrides = [f"checkpointing.checkpoint_dir={saved}", f"grpo.rollout_dumps.write_dir={folder}/dumps"]
        recipe = saved / "step_2/config.yaml"
        one_process.run(*one_process.training(folder, "grpo.max_num_steps=3", *overrides, recipe=recipe))
    return folders


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("kind", "prompts", "tokens", "lora"), [("full", 4, 32, None), ("lora", 8, 125, LORA)])
def test_a_checkpoint_opens_whole(kind, prompts, tokens, lora):
    checkpoint = find_checkpoint(CHECKPOINTS[kind])
    progress = checkpoint.progress()
    assert (progress.total_steps, progress.optimizer_updates, progress.is_complete) == (2, 2, True)
    assert (progress.consumed_samples, progress.current_epoch, progress.total_valid_tokens) == (prompts, 0, tokens)
    assert progress.metrics == read_json(checkpoint.folder / "training_info.json")["metrics"]
    assert checkpoint.lora() == lora and checkpoint.base_name() == "examples/models/glm5.2-tiny"
    assert_equal(tensors_in(checkpoint.tensors), read_with_torch(checkpoint.tensors))


@pytest.mark.parametrize(
    ("kind", "steps", "reward", "grad_norm", "tolerance"),
    [("full", [0, 1, 2, 3], 0.625, 2.0632315, 1e-5), ("lora", [3], 0.4375, 2.77, 0.02)],  # the latter is in bfloat16
)
def test_a_checkpoint_resumes_to_the_step_that_its_release_took_next(
    resumed, kind, steps, reward, grad_norm, tolerance
):
    metrics = read_metrics(resumed[kind])
    assert [row["step"] for row in metrics] == steps and metrics[-1]["train/reward"] == reward
    assert metrics[-1]["train/grad_norm"] == pytest.approx(grad_norm, rel=tolerance)

    checkpoint = find_checkpoint(resumed[kind] / "saved")
    before, after = tensors_in(find_checkpoint(CHECKPOINTS[kind]).tensors), tensors_in(checkpoint.tensors)
    assert checkpoint.progress().optimizer_updates == 3 and before.keys() == after.keys()
    # Adam's first moment gives the step's gradient, and that must explain the second moment.
    names = [key.removeprefix(FIRST_MOMENT) for key in before if key.startswith(FIRST_MOMENT)]
    for name in names:
        gradient = (after[FIRST_MOMENT + name] - 0.9 * before[FIRST_MOMENT + name]) / 0.1
        expected = 0.999 * before[SECOND_MOMENT + name] + 0.001 * gradient.square()
        torch.testing.assert_close(after[SECOND_MOMENT + name], expected, rtol=1e-3, atol=1e-14)
    assert any(not torch.equal(before[name], after[name]) for name in names)


def test_todays_checkpoint_has_these_files_and_keys(resumed):
    step = resumed["lora"] / "saved/step_3"
    old, new = ({path.relative_to(at) for path in at.rglob("*")} for at in (CHECKPOINTS["lora"] / "step_2", step))
    assert old < new and {path.name for path in new - old} == {"checksums.json", "summary.json"}
    assert read_json(step / "adapter.json") == read_json(CHECKPOINTS["lora"] / "step_2/adapter.json")
    assert read_json(step / "training_info.json").keys() == {
        *("format_version", "current_step", "total_steps", "consumed_samples", "current_epoch", "total_valid_tokens"),
        *("optimizer_updates", "metrics", "is_complete", "data", "validation", "run_id", "code"),
    }
    latest = read_json(step.with_name("latest_checkpoint_status.json"))
    assert latest.keys() == {"last_checkpoint_step", "last_successful_ckpt_save_completion"}

    tensors = step / "policy/weights/iter_0000000"
    assert read_json(tensors / "summary.json").keys() == {"checksum", "sizes"}
    count, *blocks = read_lines(tensors / "index.jsonl")
    (*box, file, start, length, checksum) = next(block for block in blocks if block[0] == f"{O_PROJ}.lora_B.weight")
    assert count == len(blocks) and box[1:] == [[16, 2], "float32", [0, 0], [16, 2]] and file == "__0_0.distcp"
    assert (tensors / file).read_bytes()[start : start + length].startswith(b"PK") and len(checksum) == 16


def test_an_exported_adapter_opens_and_is_still_exported_the_same(tmp_path):
    model = read_model(load_config(CHECKPOINTS["lora"] / "step_2/config.yaml").policy)
    file = find_adapter(str(ADAPTERS), model)
    assert_equal({f.name: read_factor(file, f, model) for f in model.lora.factors(model.weights)}, factors_in(ADAPTERS))

    export_adapter(find_checkpoint(CHECKPOINTS["lora"]), tmp_path)
    assert_equal(factors_in(tmp_path), factors_in(ADAPTERS))
    assert read_json(tmp_path / "adapter_config.json") == read_json(ADAPTERS / "adapter_config.json")


@pytest.fixture
def server(tmp_path):
    for kind in ("weights", "sampler_weights", "external_weights"):
        shutil.copytree(ADAPTERS / "server" / kind, tmp_path / "adapters/owner" / SERVER_RUN / kind / "a/1")
    return AdapterCheckpoints(tmp_path)


def test_the_servers_checkpoints_open_whole(server):
    state, sampler, external = (server.find(Address("owner", SERVER_RUN, k, "a")) for k in (STATE, SAMPLER, EXTERNAL))
    assert server.of("owner") == [external, state, sampler]
    assert (sampler.record.lora, sampler.record.updates, sampler.record.user_metadata) == (LORA, 2, {"note": "kept"})
    assert (state.record.lora, state.record.updates) == (replace(LORA, targets=frozenset({O_PROJ})), 2)
    assert (state.record.base_model, state.record.expires) == ("examples/models/glm5.2-tiny", None)

    for saved, exported, prefixes in [(sampler, ADAPTERS, []), (state, external.folder, [FIRST_MOMENT, SECOND_MOMENT])]:
        tensors, factors = tensors_in(saved.folder), factors_in(exported)
        assert_equal({name: tensors.pop(name) for name in factors}, factors)
        assert all(tensors.pop(prefix + name).any() for prefix in prefixes for name in factors)
        assert list(tensors) == ["base.witness"]


def test_the_server_still_writes_the_same_record(server):
    for old in server.of("owner"):
        address = replace(old.address, name="b")
        record = replace(old.record, lora=replace(old.record.lora, merged=frozenset({O_PROJ})))
        server.commit(server.draft(address, overwrites=False), address, record)
        assert read_json(server.find(address).folder / "checkpoint.json") == read_json(old.folder / "checkpoint.json")


SINCE_DUMP_3 = ["kept_tokens", "kept_sizes", "selections"]


def test_a_dump_opens_whole_and_is_still_written_the_same(tmp_path):
    header, rows = read_dump(path := RUN / "dumps/step_2.parquet")
    assert (header.step, header.prompts_drawn, header.index_topk, header.token_texts["4"]) == (2, 4, 16, "b")
    samples = read_lines(RUN / "log_dir/exp_001/train_data_step2.jsonl")
    for row, sample, cells in zip(rows, samples, pq.read_table(path).to_pylist(), strict=True):
        t = row.trajectory
        assert row.trained and row.messages == [{"role": "user", "content": sample["prompt"]}]
        assert [t.group, t.text, t.finish_reason, t.reward, t.components] == [
            sample[key] for key in ("group", "response", "finish_reason", "reward", "components")
        ]
        arrays = {"prompt": t.prompt, "response": t.response, "written": t.loss_mask, "logprobs": t.logprobs}
        arrays |= {"versions": t.versions, "routes": t.replay.routed_experts.ravel()}
        arrays |= {"trainer_logprobs": row.trainer_logprobs, "replayed_logprobs": row.replayed_logprobs}
        assert all(array.tolist() == cells[name] for name, array in arrays.items())
        assert t.replay.routed_experts.shape == (len(t.prompt) + len(t.response) - 1, 1, 2)

    write_dump(tmp_path / "again.parquet", header, rows)
    again = pq.read_table(tmp_path / "again.parquet")
    assert again.drop_columns(["branches", "counts", *SINCE_DUMP_3]).equals(pq.read_table(path)) and not any(
        again["branches"].to_pylist()
    )


def test_a_dump_of_format_2_opens_whole_and_is_still_written_the_same(tmp_path):
    header, rows = read_dump(path := ROOT / "tests/fixtures/dump_format_2/step_1.parquet")
    for row, cells in zip(rows, pq.read_table(path).to_pylist(), strict=True):
        assert list(map(vars, row.trajectory.branches)) == cells["branches"]
        assert row.trajectory.counts == dict(cells["counts"])
    assert [len(row.trajectory.response) for row in rows] == [0, 0, 0, 0, 72, 64, 73, 66]
    assert all(len(row.trajectory.branches) == row.trajectory.counts["branches"] >= 3 for row in rows[4:])
    write_dump(tmp_path / "again.parquet", header, rows)
    assert pq.read_table(tmp_path / "again.parquet").drop_columns(SINCE_DUMP_3).equals(pq.read_table(path))
    assert read_dump(tmp_path / "again.parquet")[0] == header


def test_a_dump_of_format_3_opens_whole_and_is_still_written_the_same(tmp_path):
    header, rows = read_dump(path := ROOT / "tests/fixtures/dump_format_3/step_1.parquet")
    selections = []
    for row, cells in zip(rows, pq.read_table(path).to_pylist(), strict=True):
        replay = row.trajectory.replay
        selections = [selections[index] if own is None else own for index, own in enumerate(cells["selections"])]
        assert replay.selections.tolist() == selections and len(selections[-1]) == 8
        assert replay.kept_sets.tokens.tolist() == cells["kept_tokens"]
        assert replay.kept_sets.sizes.tolist() == cells["kept_sizes"]
    assert header.breakdown["responses"] == len(rows) == 6
    write_dump(tmp_path / "again.parquet", header, rows)
    assert pq.read_table(tmp_path / "again.parquet").equals(pq.read_table(path), check_metadata=True)


def test_todays_dump_has_the_same_header(resumed):
    paths = RUN / "dumps/step_2.parquet", resumed["full"] / "dumps/step_3.parquet"
    old, new = (json.loads(pq.read_schema(path).metadata[b"nemo_rl.rollouts"]) for path in paths)
    own = {name: new[name] for name in ("token_texts", "breakdown")}
    assert new == old | own | {"format_version": 3, "step": 3, "prompts_drawn": 6}


def test_a_log_folder_opens_as_its_release_read_it():
    (entry,) = read_history(RUN / "history")
    digest, status = read_digest(RUN / "log_dir"), read_status(RUN / "log_dir")
    assert digest == entry.digest and digest.series["train/grad_norm"].values == [1.91831566, 1.16743911]
    assert [(s.kind, s.step) for s in digest.samples] == [("train", 1), ("train", 2), ("val", 0), ("val", 2)]
    assert (status.phase, status.step, status.last_step, status.checkpoint) == ("finished", 2, 2, "saved/step_2")
    assert Identity.read(RUN / "log_dir").wandb_id == "f053ead40928"


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_samples_of_format_1_open_whole_and_beside_those_of_a_resume(resumed):
    order = [("val", 0), ("train", 1), ("train", 2), ("val", 2)]
    stored = [
        line | dict.fromkeys(SAMPLE_KEYS_OF_FORMAT_2) | {"kind": kind, "step": step, "model": None}
        for kind, step in order
        for line in read_lines(RUN / f"log_dir/exp_001/{kind}_data_step{step}.jsonl")
    ]
    listed = list(map(json.loads, command("samples", resumed["full"], "--json").stdout.splitlines()))
    assert listed[: len(stored)] == stored
    assert {(line["step"], line["format_version"]) for line in listed[len(stored) :]} == {(3, 2)}
    rewarded = command("samples", RUN / "log_dir", "--where", "reward>0", "--limit", 0).stdout
    assert rewarded.count("  prompt ") == sum(line["reward"] > 0 for line in stored)
    for field, option in {"solved": "--never-solved", "advantage": "--where=advantage>0"}.items():
        assert f"{len(stored)} samples have no `{field}`" in command("samples", resumed["full"], option).stderr


def test_samples_of_format_2_open_whole_and_are_still_written_the_same(tmp_path):
    samples = list(read_samples(path := ROOT / "tests/fixtures/samples_format_2/train_data_step1.jsonl"))
    assert [sample.model_dump() for sample in samples] == read_lines(path) and len(samples) == 24
    write_samples(tmp_path / "again.jsonl", samples)
    assert (tmp_path / "again.jsonl").read_bytes() == path.read_bytes()


def test_a_log_folder_of_format_1_opens_in_status_score_and_the_dashboard(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    log_dir = shutil.copytree(RUN / "log_dir", tmp_path / "log_dir")
    assert json.loads(command("status", log_dir, "--json").stdout)["step"] == 2
    scored = command("score", "--config", log_dir / "exp_001/config.yaml", "--samples", log_dir)
    assert "0 of 20 samples changed" in scored.stdout
    page = json.dumps(dashboard(tmp_path / "page.html", log_dir))
    assert read_lines(log_dir / "exp_001/train_data_step2.jsonl")[0]["prompt"] in page and "1.918" in page


def test_todays_log_folder_has_the_same_keys(resumed):
    old, new = RUN / "log_dir", resumed["full"]
    assert read_json(new / "run.json") == read_json(old / "run.json")
    assert read_json(new / "status.json").keys() == read_json(old / "status.json").keys()
    for kind in ("train", "val"):
        earlier = read_lines(old / f"exp_001/{kind}_data_step2.jsonl")[0]
        sample = read_lines(new / f"exp_002/{kind}_data_step3.jsonl")[0]
        assert sample.keys() == earlier.keys() | SAMPLE_KEYS_OF_FORMAT_2 and sample["format_version"] == 2
    *earlier, latest = read_metrics(new)
    assert earlier == read_metrics(old) and latest["format_version"] == 1
    assert earlier[-1].keys() - latest.keys() == set()  # a release may add a metric, but renames none


@pytest.mark.parametrize("folder", [RUN / "history", ROOT / "tests/fixtures/history_format_1"], ids=["run", "nights"])
def test_a_history_opens_whole_and_is_still_written_the_same(tmp_path, folder):
    ancestry = {"committed": 1, "depth": 2, "lacks": "abc"}  # the one key that came after 5941f7d
    assert history.files(folder)
    for old in history.files(folder):
        entry = history.load(old)
        new = history.write(tmp_path, entry.model_copy(update={"ancestry": history.Ancestry(**ancestry)}))
        assert new.relative_to(tmp_path) == old.relative_to(folder)
        ours, theirs = (json.loads(gzip.decompress(path.read_bytes())) for path in (new, old))
        assert ours == theirs | {"ancestry": ancestry}
