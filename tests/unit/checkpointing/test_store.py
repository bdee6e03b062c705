import json
import math
import operator
import re
import shlex
import shutil
import time
from collections.abc import Sequence
from functools import cache, reduce
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nemo_rl.algorithms.deadline import Deadline
from nemo_rl.algorithms.resuming import ResumeCandidates, fingerprint
from nemo_rl.checkpointing.changes import check_changes
from nemo_rl.checkpointing.checkpoint import Checkpoint, Progress
from nemo_rl.checkpointing.experiment import check_experiment, check_finished
from nemo_rl.checkpointing.export import export
from nemo_rl.checkpointing.store import find_checkpoint
from nemo_rl.checkpointing.tensors import DamagedCheckpoint, Piece, StoredTensors, write_index, write_pieces
from nemo_rl.config import load_config
from nemo_rl.data.examples import Example
from nemo_rl.errors import UserError
from nemo_rl.models.model import read_model
from tests.support.models import load_reference
from tests.support.recipes import tiny
from tests.support.saving import store_at

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format_1"


def commit(store, step, metrics=None, **progress):
    draft, config = store.draft(step), recipe(store.root)
    write_index(draft.tensors, write_pieces(draft.tensors, 0, [Piece("w", (9,), (0,), torch.arange(9.0))]))
    (draft.model_files / "config.json").write_text(json.dumps(read_model(config.policy).hf_config))
    draft.write_state(Progress(step, metrics=metrics, data="rows", **progress), config.settings())
    store.commit(draft, step)
    return store.newest_first()[0]


@cache
def recipe(folder, *overrides):
    return tiny("checkpointing.enabled=true", f"checkpointing.checkpoint_dir={folder}", *overrides)


def candidates(folder, *overrides):
    config = recipe(folder, *overrides)
    return [own.folder.name for own in ResumeCandidates.find(config, read_model(config.policy), "rows").intact]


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


def test_nothing_is_deleted_until_the_newest_has_its_rank_and_a_deletion_is_logged(tmp_path, caplog):
    caplog.set_level("INFO")
    store = store_at(tmp_path, keep_top_k=1)
    commit(store, 1, {"validation/accuracy": math.nan})
    commit(store, 2, is_complete=False, optimizer_updates=7)
    assert len(store.newest_first()) == 2
    store.amend(Progress(2, metrics={"validation/accuracy": 0.5}))
    assert f"Deleting {tmp_path}/step_1 (val:accuracy: none), since checkpointing.keep_top_k is 1." in caplog.text
    commit(store, 3, {"validation/accuracy": 0.1})
    assert [(own.folder.name, own.progress().optimizer_updates) for own in store.newest_first()] == [
        ("step_3", 0),
        ("step_2", 7),
    ]


def test_a_score_on_other_validation_prompts_deletes_no_checkpoint(tmp_path):
    store = store_at(tmp_path, keep_top_k=1)
    for step, (accuracy, prompts) in enumerate([(0.2, "hard"), (0.9, "easy"), (0.95, "easy")], 1):
        commit(store, step, {"validation/accuracy": accuracy}, validation=prompts)
    assert [own.folder.name for own in store.newest_first()] == ["step_3", "step_1"]


def test_a_step_without_a_named_reward_ranks_last(tmp_path):
    store = store_at(tmp_path, keep_top_k=1, metric_name="train:reward/won")
    for step, metrics in enumerate([{}, {"train/reward/won": 0.1}, {}, {}], start=1):
        commit(store, step, metrics)
    assert [own.folder.name for own in store.newest_first()] == ["step_4", "step_2"]


@pytest.mark.parametrize("place", ["step_1", "step_1/policy/new", "step_99"])
def test_a_run_inside_a_checkpoint_is_refused(tmp_path, place):
    commit(store_at(tmp_path), 1)
    (problem,) = store_at(tmp_path / place).folder_problems()
    assert re.search(f"To resume that run, name {tmp_path}\\.", problem.cause + problem.remedy)
    assert not list(store_at(tmp_path / "sweep" / "step_1").folder_problems())


def with_changes(changes):
    settings = recipe("saved").settings()
    for key, value in changes.items():
        *sections, name = key.split(".")
        reduce(operator.getitem, sections, settings)[name] = value
    return settings


def saved(folder, **changes):
    (checkpoint := Checkpoint(folder)).write_state(Progress(1, data="rows"), with_changes(changes))
    return checkpoint


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("grpo.seed", 1),
        ("data.shuffle", False),
        ("policy.megatron_cfg.optimizer.lr", 1e-5),
        ("policy.megatron_cfg.scheduler.lr_decay_iters", 5),
        ("loss_fn.reference_policy_kl_penalty", 0.1),
        ("policy.generation.temperature", 0.5),
        ("env.letters.reward", "toy.coin_flip"),
    ],
)
def test_another_experiment_is_refused_until_the_remedy_allows_it(tmp_path, key, value):
    checkpoint, settings = saved(tmp_path), with_changes({key: value})
    with pytest.raises(UserError, match=f"another experiment:\n +{key}: .* -> {value}") as refusal:
        check_experiment(checkpoint, settings, "rows", ["data.train"])
    (remedy,) = shlex.split(re.search("changes, add (.*)", str(refusal.value))[1])
    assert remedy == f"checkpointing.allowed_changes=[data.train,{key}]"
    assert check_experiment(checkpoint, settings, "rows", [key])


def test_more_steps_another_layout_and_moved_files_continue_the_experiment(tmp_path):
    moved = {"env.letters.reward": "/snapshot-2/toy.py:exact_answer", "logger.log_dir": "elsewhere"}
    moved |= {"cluster.cpu_ranks": 2, "policy.megatron_cfg.tensor_model_parallel_size": 2}
    longer = {"grpo.max_num_steps": 1000, "policy.megatron_cfg.scheduler.lr_decay_iters": 1000}
    others = {
        "data.train": [{"data_path": "copy.jsonl", "env_name": "letters"}],
        "grpo.val_period": 1,
        "policy.generation.max_new_tokens": 9,
    }
    checkpoint = saved(tmp_path, **dict.fromkeys(longer, 100), **{"env.since_removed": {"reward": "a.b"}})
    assert check_experiment(checkpoint, with_changes(moved | longer | others), "rows", [])
    same_length = dict.fromkeys(longer, 100)
    check_finished(checkpoint, with_changes(moved | same_length), "grpo.max_num_steps")
    with pytest.raises(UserError, match=r"Nothing would be trained(.*\n)+.*max_new_tokens: 2 -> 9"):
        check_finished(checkpoint, with_changes(others | same_length), "grpo.max_num_steps")


EXACT = {"function": "/snapshot-2/toy.py:exact_answer", "name": "right"}


@pytest.mark.parametrize(
    ("rewards", "change"),
    [
        ([EXACT], None),
        ([{"function": "my.length", "weight": 0, "options": {"most": 9}}, EXACT], None),
        ([EXACT | {"weight": 2}], "2 x exact_answer"),
        ([EXACT, {"function": "my.length", "weight": -0.5}], r"-0.5 x length \+ 1 x exact_answer"),
    ],
)
def test_only_the_rewards_with_a_weight_define_the_experiment(tmp_path, rewards, change):
    checkpoint = saved(tmp_path)
    settings = with_changes({"env.letters.reward": None, "env.letters.rewards": rewards})
    if change:
        with pytest.raises(UserError, match=f"env.letters.rewards: 1 x exact_answer -> {change}\n"):
            check_experiment(checkpoint, settings, "rows", [])
    else:
        check_finished(checkpoint, settings, "grpo.max_num_steps")
    assert check_experiment(checkpoint, settings, "rows", ["env.letters.rewards"] if change else [])


def test_the_best_checkpoint_is_found_by_the_runs_own_metric(tmp_path):
    ranking = {"checkpointing.metric_name": "train:loss", "checkpointing.higher_is_better": False}
    for step, loss in enumerate([3, 1, 1, None, 2], start=1):
        (checkpoint := Checkpoint(tmp_path / f"step_{step}")).folder.mkdir()
        metrics = {"validation/accuracy": step} | ({"train/loss": loss} if loss else {})
        checkpoint.write_state(Progress(step, metrics=metrics), with_changes(ranking))
    assert find_checkpoint(tmp_path, best=True).folder.name == "step_3"
    with pytest.raises(UserError, match="is one checkpoint"):
        find_checkpoint(tmp_path / "step_1", best=True)
    checkpoint.write_state(Progress(5), with_changes({"checkpointing.metric_name": "val:reward/format"}))
    with pytest.raises(UserError, match=r"none has val:reward/format.\n.*step_1, step_2, step_3, step_4, step_5"):
        find_checkpoint(tmp_path, best=True)


def test_a_checkpoint_of_format_1_knows_its_data_by_name():
    checkpoint = Checkpoint(FORMAT_1 / "step_2")
    settings = load_config(checkpoint.folder / "config.yaml").settings()
    assert check_experiment(checkpoint, settings, "any rows", [])
    settings["data"]["train"][0]["data_path"] = "b.jsonl"
    with pytest.raises(UserError, match=r"data_path: None -> b\.jsonl"):
        check_experiment(checkpoint, settings, "any rows", [])


class Rows(Sequence):
    def __init__(self, count, gold="4"):
        self.count, self.gold, self.reads = count, gold, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads += 1
        return Example([{"role": "user", "content": str(range(self.count)[index])}], self.gold, {}, str(id(self)), "")


def test_data_is_known_by_its_content_at_a_cost_that_does_not_grow():
    sets = [Rows(1), Rows(20), Rows(20, gold="5"), Rows(5_000_000), Rows(5_000_001)]
    assert len(set(map(fingerprint, sets))) == len(sets) and max(own.reads for own in sets) == 64
    assert fingerprint(Rows(20)) == fingerprint(list(Rows(20)))


@pytest.mark.parametrize("file", ["training_info.json", "config.yaml", "index.jsonl", "__0_0.distcp", "config.json"])
def test_a_damaged_checkpoint_is_named_and_skipped(tmp_path, caplog, file):
    store = store_at(tmp_path)
    older, newer = commit(store, 10), commit(store, 11)
    next(newer.folder.rglob(file)).write_bytes(b"{")
    assert candidates(tmp_path) == ["step_10"] and "step_11 is damaged and is skipped" in caplog.text
    next(older.folder.rglob(file)).unlink()
    with pytest.raises(UserError, match="Every checkpoint"):
        candidates(tmp_path)


def test_a_value_of_the_wrong_type_is_damage_and_is_named(tmp_path):
    file = commit(store_at(tmp_path), 1).folder / "training_info.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"consumed_samples": None}))
    with pytest.raises(DamagedCheckpoint, match=r"training_info\.json cannot be read \(consumed_samples: .*\)$"):
        find_checkpoint(tmp_path)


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
