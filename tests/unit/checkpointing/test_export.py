"""`nemo-rl export`, against transformers and PEFT."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoTokenizer, GenerationConfig

from nemo_rl.checkpointing import output
from nemo_rl.checkpointing.adapted import BASE_FINGERPRINT, fingerprinted_weight
from nemo_rl.checkpointing.checkpoint import Progress
from nemo_rl.checkpointing.model_files import write_model_files
from nemo_rl.checkpointing.tensors import Piece, write_index, write_pieces
from nemo_rl.cli.export import export
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.errors import RunError, UserError
from nemo_rl.models.model import read_model
from tests.support.adapters import Float64, in_peft
from tests.support.models import load_reference, read_tensors
from tests.support.recipes import lora, on_checkpoint, tiny
from tests.support.saving import store_at

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format_1"
BF16, IDS = "policy.precision=bfloat16", torch.arange(3, 15)[None]


def saved(folder, base, *overrides, size=0.05):
    """A checkpoint, with a random adapter if the recipe has one. Returns what it holds."""
    config = tiny(*on_checkpoint(base), *overrides)
    model, store, tensors = read_model(config.policy), store_at(folder), read_tensors(base)
    if model.lora:
        torch.manual_seed(0)
        fingerprint = tensors[fingerprinted_weight(model).name][0].to(getattr(torch, config.policy.precision))
        tensors = {own.name: size * torch.randn(own.shape) for own in model.lora.factors(model.weights)}
        tensors[BASE_FINGERPRINT] = fingerprint
    draft = store.draft(1)
    pieces = [Piece(name, tuple(own.shape), (0,) * own.dim(), own) for name, own in tensors.items()]
    write_index(draft.tensors, write_pieces(draft.tensors, 0, pieces))
    write_model_files(draft, model, config.policy.precision, Tokenizer(config.policy.tokenizer, None).hf, (0, 7))
    draft.write_state(Progress(1), config.settings())
    store.commit(draft, 1)
    return tensors


def assert_is_the_trained_model(model, base, factors):
    with torch.no_grad():
        expected, untrained = Float64(base, factors, scale=4)(IDS).logits.float(), load_reference(base)(IDS).logits
        assert (model(IDS).logits - expected).abs().max() < 1e-4 < (untrained - expected).abs().max() / 10


@pytest.mark.parametrize(
    ("family", "settings", "in_the_base"),
    [
        ("glm5.2", {}, ("kv_b_proj",)),
        (
            "qwen2",
            {"target_modules": "[all-linear,lm_head]", "merged_modules": "q_proj"},
            ("head", "q_proj", "k_proj", "v_proj"),
        ),
    ],
)
def test_what_an_engine_cannot_adapt_is_exported_in_a_base(
    checkpoints, tmp_path, caplog, family, settings, in_the_base
):
    factors = saved(tmp_path / "run", checkpoints[family], *lora(**settings))
    export(tmp_path / "run", tmp_path / "out")
    assert not [own for own in caplog.records if own.levelname == "WARNING"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["adapter", "base"]
    names = load_file(tmp_path / "out" / "adapter" / "adapter_model.safetensors")
    assert names and not [name for name in names if name.partition(".lora_")[0].endswith(in_the_base)]
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out" / "adapter")
    assert_is_the_trained_model(model, checkpoints[family], factors)


def test_with_every_target_in_the_base_the_export_is_one_model(checkpoints, tmp_path):
    factors = saved(tmp_path / "run", checkpoints["llama"], *lora(target_modules="lm_head"))
    export(tmp_path / "run", tmp_path / "out")
    assert_is_the_trained_model(load_reference(tmp_path / "out"), checkpoints["llama"], factors)


def test_an_adapter_brings_the_config_that_it_was_trained_with(checkpoints, tmp_path):
    saved(tmp_path / "run", checkpoints["llama"], *lora(), "policy.hf_config_overrides={rms_norm_eps:0.5}")
    export(tmp_path / "run", tmp_path / "out")
    assert AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out" / "adapter").config.rms_norm_eps == 0.5


def test_an_adapter_brings_its_chat_template(checkpoints, tmp_path):
    (template := tmp_path / "own.jinja").write_text("Q: {{ messages[0].content }} A:")
    factors = saved(tmp_path / "run", checkpoints["llama"], *lora(), f"policy.tokenizer.chat_template={template}")
    export(tmp_path / "run", tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "1+1"}], tokenize=False) == "Q: 1+1 A:"
    assert_is_the_trained_model(in_peft(checkpoints["llama"], tmp_path / "out"), checkpoints["llama"], factors)


@pytest.mark.parametrize("overrides", [[], lora()], ids=["whole", "adapter"])
def test_the_bases_sampling_settings_are_kept(checkpoints, tmp_path, overrides):
    base = Path(shutil.copytree(checkpoints["llama"], tmp_path / "base"))
    GenerationConfig(do_sample=True, temperature=0.6, top_k=20, eos_token_id=7).save_pretrained(base)
    saved(tmp_path / "run", base, *overrides)
    export(tmp_path / "run", tmp_path / "out")
    kept = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (kept.do_sample, kept.temperature, kept.top_k, kept.eos_token_id) == (True, 0.6, 20, [0, 7])


def test_a_merge_that_would_lose_the_adapter_is_refused(checkpoints, tmp_path):
    saved(tmp_path / "small", checkpoints["llama"], *lora(), BF16, size=1e-3)
    with pytest.raises(UserError, match=r"Only \d+% of the adapter's change would survive rounding to bfloat16"):
        export(tmp_path / "small", tmp_path / "out", merged=True)
    assert [path.name for path in tmp_path.iterdir()] == ["small"]
    export(tmp_path / "small", tmp_path / "out", merged=True, lossy=True)
    saved(tmp_path / "large", checkpoints["llama"], *lora(), BF16)
    export(tmp_path / "large", tmp_path / "kept", merged=True)


def test_rounding_that_the_trainer_did_too_is_no_loss(checkpoints, tmp_path):
    saved(tmp_path / "run", checkpoints["llama"], *lora(target_modules="lm_head"), BF16, size=1e-3)
    export(tmp_path / "run", tmp_path / "out", merged=True)
    assert read_tensors(tmp_path / "out")["lm_head.weight"].dtype == torch.bfloat16


def test_in_an_fp8_base_the_merged_weights_keep_their_precision(checkpoints, tmp_path):
    saved(tmp_path / "run", checkpoints["vllm-fp8"], *lora(target_modules="[o_proj,kv_b_proj]"), BF16)
    export(tmp_path / "run", tmp_path / "out", fp8=True)
    tensors, attention = read_tensors(tmp_path / "out" / "base"), "model.layers.0.self_attn"
    config = json.loads((tmp_path / "out" / "base" / "config.json").read_text())
    assert f"{attention}.kv_b_proj" in config["quantization_config"]["modules_to_not_convert"]
    assert tensors[f"{attention}.kv_b_proj.weight"].dtype == torch.bfloat16
    assert tensors[f"{attention}.o_proj.weight"].dtype == torch.float8_e4m3fn


def test_a_base_that_was_named_by_a_variable_is_found_by_it(checkpoints, tmp_path, monkeypatch):
    saved(tmp_path / "run", checkpoints["llama"], *lora())
    settings = yaml.safe_load((file := tmp_path / "run" / "step_1" / "config.yaml").read_text())
    settings["policy"]["model_name"] = "${oc.env:MY_BASE}"
    file.write_text(yaml.safe_dump(settings))
    with pytest.raises(UserError, match="MY_BASE"):
        export(tmp_path / "run", tmp_path / "out")
    monkeypatch.setenv("MY_BASE", str(tmp_path / "gone"))
    with pytest.raises(UserError, match="with --base"):
        export(tmp_path / "run", tmp_path / "out", merged=True)
    monkeypatch.setenv("MY_BASE", str(checkpoints["llama"]))
    export(tmp_path / "run", tmp_path / "out")
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(checkpoints["llama"])


def test_no_damage_to_a_file_that_describes_the_model_is_exported(checkpoints, tmp_path):
    saved(tmp_path / "run", checkpoints["llama"], *lora())
    step, rng = tmp_path / "run" / "step_1", random.Random(0)
    files = [*sorted((step / "policy" / "tokenizer").iterdir()), step / "adapter.json"]
    assert {"tokenizer.json", "config.json", "chat_template.jinja"} < {file.name for file in files}
    for file in files:
        flipped = bytearray(original := file.read_bytes())
        flipped[rng.choice([place for place, byte in enumerate(original) if chr(byte).isalnum()])] ^= 1
        for damaged in (flipped, original[: len(original) // 2], None):
            file.write_bytes(damaged) if damaged else file.unlink()
            with pytest.raises(UserError, match=file.name):
                export(tmp_path / "run", tmp_path / "out")
        file.write_bytes(original)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tokenizer.json", lambda text: text[:500]),
        ("config.json", lambda text: text.replace('_size": 16', '_size": 96')),
    ],
)
def test_without_checksums_the_files_must_still_make_sense(tmp_path, name, damage):
    file = Path(shutil.copytree(FORMAT_1, tmp_path / "run")) / "step_2" / "policy" / "tokenizer" / name
    file.write_text(damage(file.read_text()))
    with pytest.raises(UserError, match=name):
        export(tmp_path / "run", tmp_path / "out")


@pytest.mark.parametrize("target", [".", "../link", "../dangling", "new/deeper"])
def test_any_empty_or_new_folder_will_do(tmp_path, monkeypatch, target):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    (tmp_path / "dangling").symlink_to("absent")
    monkeypatch.chdir(tmp_path / "empty")
    export(FORMAT_1, Path(target))
    assert "lm_head.weight" in read_tensors(Path(target)) and (Path(target) / "config.json").exists()
    assert (tmp_path / "link").is_symlink() and not list(tmp_path.rglob("tmp_*"))


@pytest.mark.parametrize("target", ["file", "file/model", "loop", "."])
def test_a_folder_that_will_not_do_is_refused_before_any_work(tmp_path, monkeypatch, target):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.delattr(output, "save_file")
    with pytest.raises(UserError, match=r"Name a.* folder"):
        export(FORMAT_1, tmp_path / target)


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "save_file", lambda *arguments: Path("/dev/full").write_bytes(b"model"))
    with pytest.raises(RunError, match="No space left"):
        export(FORMAT_1, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [("adapter", "merged"), ("adapter", "fp8"), ("lossy",)])
def test_options_that_contradict_each_other_are_refused(tmp_path, options):
    with pytest.raises(UserError, match=f"--{options[0]}"):
        export(FORMAT_1.with_name("adapters_format_1") / "run", tmp_path, **dict.fromkeys(options, True))
