"""NeMo-RL's recipes, with their models' configs."""

import pytest

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.config.recipe import read_despite_mistakes
from tests.support.model_configs import config_file


@pytest.mark.slow
def test_most_of_them_pass(shared_data, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", "/lustre/cache")
    root, passed = shared_data / "nemo_rl_recipes", []
    for path in (root / line for line in (root / "grpo_megatron_vllm.txt").read_text().split()):
        name = read_despite_mistakes(path).config.policy.model_name
        if config := config_file(name, shared_data, tmp_path):
            found = Subject(str(path), [f"policy.model_name={config}"]).diagnose()
            print(path.stem, [(error.key, error.cause) for error in found.errors])
            passed += [path.stem] if found.plan and not found.errors else []
    assert len(passed) >= 42, len(passed)
