"""An exported reward model gives the trainer's scores in transformers and PEFT, and in a run that starts from it."""

import json

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from nemo_rl.checkpointing.classifier import padding_token
from nemo_rl.cli.export import export
from nemo_rl.config.problems import RecipeError
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.distributed.imports import hiding
from nemo_rl.losses.offline import BradleyTerryLoss
from nemo_rl.planning.plan import make_plan
from nemo_rl.records.pairs import paired
from nemo_rl.records.sampling import Sampling
from nemo_rl.runtime.reward_ranks import as_samples
from nemo_rl.runtime.specs import policy_spec
from tests.support.adapters import trained_adapter
from tests.support.models import FAMILIES, NIGHTLY_FAMILIES, VOCAB
from tests.support.ranks import on_ranks
from tests.support.recipes import megatron, on_checkpoint, tiny
from tests.support.saving import save, store_at
from tests.support.training import Rank

# It closes a conversation with the end token, which is the tokenizer's only special one.
TEMPLATE = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
CHATS = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answers in {"Hi": ("Hello there, you.", "No"), "Name a number": ("287", "One 287")}.items()
    for answer in answers
]


def settings(base, folder):
    (folder / "chat.jinja").write_text(TEMPLATE)
    return [*on_checkpoint(base), f"policy.tokenizer.chat_template={folder / 'chat.jinja'}"]


def scores(device, overrides, folder=None):
    """With `folder`, they are those after an update, which is saved there."""
    rank = Rank(device, overrides, lambda config: make_plan(config.changed({"policy.reward_model_cfg.enabled": True})))
    hf = Tokenizer(rank.config.policy.tokenizer, VOCAB).hf
    tokens = [np.array(hf.apply_chat_template(chat, return_dict=False), np.int32) for chat in CHATS]
    pairs = paired([as_samples(tokens[:2]), as_samples(tokens[2:])])
    if folder:
        rank.trainer.forward_backward(rank.share(pairs), Sampling(), BradleyTerryLoss(2))
        rank.trainer.step(1)
        save(rank, store_at(folder), 1)
    values = rank.trainer.forward(rank.share(pairs), Sampling()).logprobs
    return [float(values[index][0]) for index in range(len(CHATS))]


def assert_scores(model, folder, expected):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    batch = tokenizer.apply_chat_template(CHATS, padding=True, return_tensors="pt")
    assert not batch["attention_mask"].all() and np.ptp(expected) > 0.01
    with torch.no_grad():
        alone = [model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item() for chat in CHATS]
        assert alone == pytest.approx(expected, abs=1e-4)
        assert model(**batch).logits[:, 0].tolist() == pytest.approx(expected, abs=1e-4)


@hiding(["fla"])
def assert_whole_model(folder, expected):
    options = {"trust_remote_code": True, "output_loading_info": True}
    model, report = AutoModelForSequenceClassification.from_pretrained(folder, **options)
    assert not any(report.values()), report
    assert type(model).__name__ == json.loads((folder / "config.json").read_text())["architectures"][0]
    assert_scores(model, folder, expected)


@pytest.fixture(autouse=True)
def modules_apart(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))


OTHERS = pytest.param([name for name in FAMILIES if name not in ("qwen2", "glm5.2")], marks=pytest.mark.nightly)
# transformers has no text model for GLM-5.3-Flash.
HYBRIDS = pytest.param(sorted(NIGHTLY_FAMILIES.keys() - {"glm5.3-flash"}), marks=pytest.mark.nightly, id="hybrids")


@pytest.mark.parametrize("families", [pytest.param(["qwen2", "glm5.2"], marks=pytest.mark.slow), OTHERS, HYBRIDS])
def test_a_whole_model(checkpoints, tmp_path, families):
    trained = on_ranks(1, {f: (scores, settings(checkpoints[f], tmp_path), tmp_path / f) for f in families})
    for family in families:
        export(tmp_path / family, tmp_path / f"{family}-hf")
        assert_whole_model(tmp_path / f"{family}-hf", trained[family][0])
    again = on_ranks(1, {f: (scores, settings(tmp_path / f"{f}-hf", tmp_path)) for f in families})
    assert all(again[family][0] == pytest.approx(trained[family][0], abs=1e-6) for family in families)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", pytest.param("glm5.2", marks=pytest.mark.nightly)])
def test_every_export_of_an_adapter_has_the_head(checkpoints, tmp_path, family):
    recipe = settings(checkpoints[family], tmp_path) + trained_adapter()
    (expected,) = on_ranks(1, {"": (scores, recipe, tmp_path / "run")})[""]
    export(tmp_path / "run", tmp_path / "merged", merged=True)
    assert_whole_model(tmp_path / "merged", expected)

    export(tmp_path / "run", tmp_path / "default")
    adapter = tmp_path / "default" / ("adapter" if family == "glm5.2" else "")
    options = {"num_labels": 1, "pad_token_id": AutoTokenizer.from_pretrained(adapter).pad_token_id}
    model = AutoPeftModelForSequenceClassification.from_pretrained(adapter, trust_remote_code=True, **options)
    assert_scores(model, adapter, expected)

    export(tmp_path / "run", tmp_path / "peft", adapter=True)
    restoring = megatron(**{"peft.restore_from": tmp_path / "peft"})
    assert on_ranks(1, {"": (scores, recipe + restoring)})[""][0] == pytest.approx(expected, abs=1e-6)
    config = tiny(*on_checkpoint(checkpoints[family]), *trained_adapter(), *restoring)
    with pytest.raises(RecipeError, match="a reward model's adapter"):
        policy_spec(config, make_plan(config))


@pytest.mark.parametrize(
    ("special", "ending", "expected"),
    [
        ({"pad_token": "<pad>", "extra_special_tokens": ["<x>"]}, "<eos>", "<pad>"),
        ({"pad_token": "<eos>", "extra_special_tokens": ["<x>"]}, "<eos>", "<x>"),
        ({"pad_token": "<pad>", "extra_special_tokens": ["<x>"]}, "<pad>", "<x>"),
        ({}, "", "<eos>"),
        ({"pad_token": "<eos>"}, "<eos>", "Ġ287"),
    ],
)
def test_no_conversation_ends_with_the_padding_token(special, ending, expected):
    template = "{% for m in messages %}{{ m.content }}" + ending + "{% endfor %}"
    hf = Tokenizer(TokenizerConfig(name="bytes", chat_template=template), VOCAB).hf
    hf.add_special_tokens(special)
    assert hf.convert_ids_to_tokens(padding_token(hf, [hf.eos_token_id])) == expected
