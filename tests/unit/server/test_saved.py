import contextlib
import json
import os
import time
from dataclasses import replace
from itertools import count

import pytest

from nemo_rl.models.lora import Lora
from nemo_rl.server import limits
from nemo_rl.server.checkpoints import AdapterCheckpoints, AdapterRecord, Address
from nemo_rl.server.errors import ApiError, NotFound

RUN = "0" * 32 + ":train:0"
ADDRESS = Address("owner", RUN, "weights", "a")
RECORD = AdapterRecord("base", Lora(2, 32, False, frozenset({"lm_head"})), 0, 0, None, None)


def save(store, updates=0, address=ADDRESS, **changes):
    draft = store.draft(address, overwrites=True)
    (draft / "tensors").write_text(str(updates))
    store.commit(draft, address, replace(RECORD, updates=updates, **changes))


def test_a_save_over_a_name_that_ends_at_any_flush_leaves_a_whole_state(tmp_path, monkeypatch):
    outcomes = []
    for last in range(12):
        (root := tmp_path / str(last)).mkdir()
        save(store := AdapterCheckpoints(root), 1)
        with monkeypatch.context() as patch, contextlib.suppress(ZeroDivisionError):
            patch.setattr(os, "fsync", lambda file, left=count(last, -1): 1 / next(left))  # noqa: B008
            save(store, 2)
        (saved,) = (store := AdapterCheckpoints(root)).of("owner")
        assert (saved.folder / "tensors").read_text() == str(saved.record.updates) and not any(store.scratch.iterdir())
        outcomes.append(saved.record.updates)
    assert outcomes == [1] * 3 + [2] * 9 and len(list(saved.folder.parent.iterdir())) == 1


@pytest.mark.parametrize(
    "path",
    [f"tinker://{RUN}/weights/{name}" for name in ("..", "../a", "a/../..", "", ".a", "a\n", "a\0", "*", "a" * 129)]
    + ["tinker://../weights/a", f"tinker://{RUN}/../a", f"{RUN}/weights/a", "/etc/a"],
)
def test_no_path_leads_out_of_its_folder(path):
    with pytest.raises(ApiError, match="is not a checkpoint's"):
        Address.parse("owner", path)


def test_format_1_is_read_and_a_later_or_damaged_record_is_refused(tmp_path):
    (folder := tmp_path / "adapters/owner" / RUN / "weights/a/1").mkdir(parents=True)
    lora = {"rank": 2, "alpha": 32, "shared_outer": False, "targets": ["lm_head"], "unties": False}
    fields = {"base_model": "base", "lora": lora, "updates": 0, "time": 0, "expires": None, "user_metadata": None}
    store, file = AdapterCheckpoints(tmp_path), folder / "checkpoint.json"
    file.write_text(json.dumps(fields | {"format_version": 1}))
    assert store.find(ADDRESS).record == RECORD
    for text, message in [(json.dumps(fields | {"format_version": 2}), "has format 2"), ("{", "cannot be read")]:
        file.write_text(text)
        with pytest.raises(ApiError, match=message):
            store.find(ADDRESS)
        store.delete_expired()
        assert file.exists()


def test_checkpoints_expire_and_a_key_has_only_so_many(tmp_path, monkeypatch):
    store, other = AdapterCheckpoints(tmp_path), replace(ADDRESS, name="b")
    monkeypatch.setattr(limits, "CHECKPOINTS", 1)
    save(store, expires=time.time() - 1)
    with pytest.raises(NotFound):
        store.find(ADDRESS)
    store.delete_expired()
    save(store, address=other, expires=time.time() + 3600)
    store.delete_expired()
    save(store, address=replace(ADDRESS, owner="another"))
    with pytest.raises(ApiError, match="the limit"):
        save(store)
    assert [saved.address for saved in store.of("owner")] == [other]
