"""What `check` and a run's start say of an EAGLE-3 draft."""

import json

import pytest
from safetensors.torch import load_file, save_file

from nemo_rl.config.problems import RecipeError
from nemo_rl.models.eagle import fetch_draft, find_draft
from nemo_rl.models.model import read_model
from nemo_rl.planning.drafts import unread_draft
from nemo_rl.planning.engine_memory import engine_memory
from nemo_rl.planning.hardware import GPUS
from nemo_rl.planning.plan import make_plan
from tests.support.eagle import drafting, write_draft
from tests.support.recipes import on_checkpoint, tiny


def recipe(policy, *overrides):
    return tiny(*on_checkpoint(policy), "policy.generation.backend=vllm", *overrides)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"hidden_size": 64}, "hidden size of 64, and the policy has 128"),
        ({"target_hidden_size": 256}, "hidden size of 256"),
        ({"vocab_size": 999}, "vocabulary of 999 tokens"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1, 9]}, "input of layer 9, and the policy has 2"),
        ({"eagle_aux_hidden_state_layer_ids": None}, "names no layers"),
        ({"num_attention_heads": 1}, "1 heads cannot be divided among 2"),
        ({"hidden_size": "wide"}, "lacks a size, or has a wrong one"),
        ({"speculators_model_type": "dflash", "architectures": None}, "does not describe an EAGLE-3 draft"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(checkpoints, tmp_path, changes, expected):
    draft = write_draft(tmp_path / "draft", policy := checkpoints["vllm-dense"], **changes)
    with pytest.raises(RecipeError, match=expected):
        make_plan(recipe(policy, drafting(draft), "policy.generation.vllm_cfg.tensor_parallel_size=2"))


def test_a_language_model_is_no_draft_and_a_family_may_take_none(checkpoints, tmp_path):
    dense, moe = checkpoints["vllm-dense"], checkpoints["vllm-moe"]
    with pytest.raises(RecipeError, match="does not describe an EAGLE-3 draft"):
        make_plan(recipe(dense, drafting(dense)))
    with pytest.raises(RecipeError, match="Glm4MoeLiteForCausalLM gives no hidden states"):
        make_plan(recipe(moe, drafting(write_draft(tmp_path / "draft", moe))))


def test_a_draft_that_is_elsewhere_passes_the_plan_and_stops_the_start(checkpoints, tmp_path):
    make_plan(config := recipe(checkpoints["vllm-dense"], drafting(tmp_path / "absent")))
    assert "There is no folder" in unread_draft(config.policy.generation).cause
    with pytest.raises(RecipeError, match="There is no folder"):
        fetch_draft(str(tmp_path / "absent"))


def test_a_draft_without_its_tensors_stops_the_start(checkpoints, tmp_path):
    draft = write_draft(tmp_path / "draft", checkpoints["vllm-dense"], own_head=True)
    assert fetch_draft(str(draft)) == draft
    tensors = load_file(path := draft / "model.safetensors")
    save_file({name: tensor.clone() for name, tensor in tensors.items() if name != "d2t"}, path)
    with pytest.raises(RecipeError, match="lacks the tensor d2t"):
        fetch_draft(str(draft))
    path.unlink()
    with pytest.raises(RecipeError, match="holds no weights"):
        fetch_draft(str(draft))


def test_both_forms_of_config_count_the_drafts_matrices_and_cache(checkpoints, tmp_path):
    draft = write_draft(tmp_path / "draft", policy := checkpoints["vllm-dense"], own_head=True)
    settings = json.loads((draft / "config.json").read_text())
    outer = {name: settings.pop(name) for name in ("draft_vocab_size", "eagle_aux_hidden_state_layer_ids")}
    (other := tmp_path / "speculators").mkdir()
    nested = {"speculators_model_type": "eagle3", "transformer_layer_config": settings}
    (other / "config.json").write_text(json.dumps(outer | nested))
    stored = sum(own.numel() for own in load_file(draft / "model.safetensors").values() if own.dim() == 2)
    parameters = stored + 128 * settings["vocab_size"]  # it may have an embedding
    assert find_draft(str(draft)).parameters == find_draft(str(other)).parameters == parameters

    configs = recipe(policy), recipe(policy, drafting(draft))
    plain, beside = (engine_memory(own, read_model(own.policy), GPUS["H100"]).parts for own in configs)
    assert beside["engine weights"] - plain["engine weights"] == 4 * parameters
    assert beside["KV cache"] >= 2 * plain["KV cache"]  # its one layer has as many keys as the policy's two
