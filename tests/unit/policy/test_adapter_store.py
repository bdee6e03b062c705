import pytest
import torch

from nemo_rl.checkpointing.checkpoint import DamagedCheckpoint
from nemo_rl.policy.lora.store import AdapterStore, StoreCapacity

VALUES = {"a": torch.randn(4, 5), "b": torch.randn(1, 7), "c": torch.randn(4, 0)}  # a stage may hold no factor


def filled(folder):
    store = AdapterStore(StoreCapacity(1, 1, folder), torch.device("cpu"))
    for name, values in VALUES.items():
        store.put(name, values.clone())
    return store


def test_with_room_for_two_the_third_waits_on_disk_and_comes_back_unchanged(tmp_path):
    store = filled(tmp_path)
    for name in "abccbaacb":
        store.fetch(name)
        assert torch.equal(store[name], VALUES[name]) and len(list(tmp_path.iterdir())) == 1
    for name in VALUES:
        store.drop(name)
    assert not any(tmp_path.iterdir())


def test_a_changed_file_is_noticed(tmp_path):
    store, (file,) = filled(tmp_path), tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(DamagedCheckpoint):
        store.fetch("a")


def test_a_disk_that_refuses_loses_no_adapter(tmp_path):
    store = AdapterStore(StoreCapacity(1, 0, tmp_path / "absent"), torch.device("cpu"))
    store.put("a", VALUES["a"].clone())
    with pytest.raises(OSError):
        store.put("b", VALUES["b"].clone())
    for name in "ab":
        store.fetch(name)
        assert torch.equal(store[name], VALUES[name])
