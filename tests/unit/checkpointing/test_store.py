import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nemo_rl.algorithms.checkpoints import Candidates
from nemo_rl.algorithms.deadline import Deadline
from nemo_rl.checkpointing.changes import check_changes
from nemo_rl.checkpointing.checkpoint import Checkpoint, Progress
from nemo_rl.checkpointing.export import export
from nemo_rl.checkpointing.store import find_checkpoint
from nemo_rl.checkpointing.tensors import DamagedCheckpoint, Piece, StoredTensors, write_index, write_pieces
from nemo_rl.errors import UserError
from nemo_rl.models.model import read_model
from tests.support.models import load_reference
from tests.support.recipes import tiny
from tests.support.saving import store_at

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format_1"


def commit(store, step, metrics=None):
    draft, config = store.draft(step), recipe(store.root)
    write_index(draft.tensors, write_pieces(draft.tensors, 0, [Piece("w", (9,), (0,), torch.arange(9.0))]))
    (draft.model_files / "config.json").write_text(json.dumps(read_model(config.policy).hf_config))
    draft.write_state(Progress(step, metrics=metrics), config.settings())
    store.commit(draft, step)
    return store.newest_first()[0]


def recipe(folder, *overrides):
    return tiny("checkpointing.enabled=true", f"checkpointing.checkpoint_dir={folder}", *overrides)


def candidates(folder, *overrides):
    config = recipe(folder, *overrides)
    return [own.folder.name for own in Candidates.find(config, read_model(config.policy)).whole]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"keep_top_k": 1}, [6, 4]),
        ({"keep_top_k": 3}, [6, 5, 4, 2]),
        ({"keep_top_k": 1, "higher_is_better": False}, [6, 1]),
        ({"keep_top_k": 2, "metric_name": None}, [6, 5]),
        ({"keep_top_k": None}, [6, 5, 4, 3, 2, 1]),
    ],
)
def test_the_best_and_the_latest_are_kept(tmp_path, settings, kept):
    store = store_at(tmp_path, **settings)
    for step, accuracy in enumerate([0.1, 0.9, None, 0.9, 0.5, 0.2], start=1):
        commit(store, step, None if accuracy is None else {"validation/accuracy": accuracy})
    assert [own.progress().total_steps for own in store.newest_first()] == kept
    assert json.loads((tmp_path / "latest_checkpoint_status.json").read_text())["last_checkpoint_step"] == 6


@pytest.mark.parametrize("file", ["training_info.json", "config.yaml", "index.jsonl", "__0_0.distcp", "config.json"])
def test_a_damaged_checkpoint_is_named_and_skipped(tmp_path, caplog, file):
    store = store_at(tmp_path)
    older, newer = commit(store, 10), commit(store, 11)
    next(newer.folder.rglob(file)).write_bytes(b"{")
    assert candidates(tmp_path) == ["step_10"] and "step_11 is damaged and is skipped" in caplog.text
    next(older.folder.rglob(file)).unlink()
    with pytest.raises(UserError, match="Every checkpoint"):
        candidates(tmp_path)


def test_a_flipped_bit_is_found_as_it_is_read(tmp_path):
    checkpoint = commit(store_at(tmp_path), 1)
    file = checkpoint.tensors / "__0_0.distcp"
    file.write_bytes(
        file.read_bytes().replace(torch.tensor([8.0]).numpy().tobytes(), torch.tensor([9.0]).numpy().tobytes())
    )
    with pytest.raises(DamagedCheckpoint, match="wrong checksum for w"):
        StoredTensors(checkpoint.tensors).read("w")


def test_a_key_that_is_newer_than_the_checkpoint_is_a_change_only_when_it_is_set():
    config = tiny()
    old, model = config.settings(), read_model(config.policy)
    del old["policy"]["megatron_cfg"]["deterministic_mode"]
    checkpoint = SimpleNamespace(settings=lambda: old, lora=lambda: None, hf_config=lambda: model.hf_config)
    assert check_changes(checkpoint, config.settings(), model) == []
    changed = tiny("policy.megatron_cfg.deterministic_mode=true").settings()
    assert check_changes(checkpoint, changed, model) == ["policy.megatron_cfg.deterministic_mode: False -> True"]


def test_a_change_to_the_model_is_refused_and_others_are_listed(tmp_path, caplog):
    caplog.set_level("INFO")
    commit(store_at(tmp_path), 1)
    assert candidates(tmp_path, "grpo.max_num_steps=999") and "grpo.max_num_steps: 100 -> 999" in caplog.text
    for change in ("+policy.hf_config_overrides.index_topk=8", "policy.precision=bfloat16"):
        with pytest.raises(UserError, match="It changes the model"):
            candidates(tmp_path, change)


@pytest.mark.parametrize(
    ("info", "expected"), [({"total_steps": 5}, "NVIDIA's NeMo-RL"), ({"format_version": 99}, "Upgrade")]
)
def test_a_checkpoint_that_is_not_ours_is_refused_untouched(tmp_path, info, expected):
    (tmp_path / "step_5").mkdir()
    (tmp_path / "step_5" / "training_info.json").write_text(json.dumps(info))
    with pytest.raises(UserError, match=expected):
        candidates(tmp_path)
    assert len(list(tmp_path.rglob("*"))) == 2


def test_a_60_minute_job_that_starts_in_20_saves_by_minute_50(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_START_TIME", "6000")
    clock = [6000 + 20 * 60]
    monkeypatch.setattr(time, "time", lambda: clock[0])
    deadline = Deadline(tiny("checkpointing.checkpoint_must_save_by='00:00:50:00'").checkpointing.deadline_seconds)
    while not deadline.is_near():
        clock[0] += 4 * 60
    assert (clock[0] - 6000) / 60 == 44  # the next step would end at 48, and leave 2 minutes for a save


def test_a_checkpoint_of_format_1_opens_whole(tmp_path):
    checkpoint = find_checkpoint(Path(shutil.copytree(FORMAT_1, tmp_path / "run")))
    assert checkpoint == Checkpoint(tmp_path / "run" / "step_2") and checkpoint.progress().optimizer_updates == 2
    stored = StoredTensors(checkpoint.tensors)
    assert all(stored.read(key).isfinite().all() for key in stored.blocks)
    export(checkpoint, tmp_path / "model", 1 << 20)
    assert torch.equal(load_reference(tmp_path / "model").lm_head.weight, stored.read("lm_head.weight").float())
    with pytest.raises(UserError, match="not empty"):
        export(checkpoint, tmp_path / "model", 1 << 20)


def test_an_edited_config_json_is_a_change_to_the_model(tmp_path):
    config = commit(store_at(tmp_path), 1).model_files / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"index_topk": 4}))
    with pytest.raises(UserError, match="no longer fits"):
        candidates(tmp_path)
