"""A name that may be a folder or a model on the Hub."""

import pytest

from nemo_rl.models.hub import Unavailable, fetch


def test_a_misspelt_folder_of_an_earlier_run_gets_the_nearest_name(tmp_path, monkeypatch):
    def refusing(name, **_):
        raise OSError("No such model")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refusing)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "results/sft").mkdir(parents=True)
    with pytest.raises(Unavailable, match=r"Did you mean the folder results/sft\?"):
        fetch("results/sftt", "policy.model_name", ["config.json"])
    with pytest.raises(Unavailable) as other:
        fetch("someone/sftt", "policy.model_name", ["config.json"])
    assert "Did you mean" not in str(other.value)
