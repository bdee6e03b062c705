"""An earlier run's checkpoint as a model, against its export."""

import random
import shutil
from pathlib import Path

import pytest
import torch

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checkpointing import tensors as tensor_format
from nemo_rl.checkpointing.adapted import BASE_FINGERPRINT, fingerprinted_weight
from nemo_rl.checkpointing.checkpoint import Progress
from nemo_rl.checkpointing.model_files import write_model_files
from nemo_rl.checkpointing.tensors import Piece, write_index, write_pieces
from nemo_rl.cli.export import export
from nemo_rl.config import load_config
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.errors import UserError
from nemo_rl.launch.job_paths import paths_of
from nemo_rl.launch.prepare import fetch_inputs
from nemo_rl.models.table import SCORE_HEAD
from nemo_rl.planning.plan import make_plan
from nemo_rl.runtime.specs import policy_spec
from tests.support.models import read_tensors
from tests.support.recipes import ROOT, TINY, lora, on_checkpoint
from tests.support.saving import store_at

CPU = torch.device("cpu")
FIXTURES = ROOT / "tests" / "fixtures"
RM = "rm-glm5.2-tiny-1n0g-megatron"
PPO = "ppo-glm5.2-tiny-1n0g-megatron"
BF16 = "policy.precision=bfloat16"
ADAPTER = lora(dim=2, target_modules="[o_proj,down_proj]")
SMALL = "policy.hf_config_overrides={num_hidden_layers:1}"
TEMPLATE = "{{ messages[0].content }}="


def spec_of(*overrides, recipe=TINY, **options):
    config = load_config(recipe, overrides)
    return policy_spec(config, make_plan(config), **options)


def start(name, *overrides, **options):
    return spec_of(f"policy.model_name={name}", *overrides, **options)


def of_export(folder, *overrides, **options):
    return start(folder, "policy.random_init=false", *overrides, **options)


def save(run, *overrides, step=1, size=0.05, recipe=TINY):
    """Saves what a run trains, moved at random from its starting values, and returns that."""
    config = load_config(recipe, [*overrides, f"logger.log_dir={run}-logs"])
    spec, store, dtype = policy_spec(config, make_plan(config)), store_at(run), getattr(torch, config.policy.precision)
    model, generator = spec.model, torch.Generator().manual_seed(step)
    head = [weight for weight in model.weights if weight.name == SCORE_HEAD]
    trained = [*model.lora.factors(model.weights), *head] if model.lora else [*model.weights, *spec.unused_weights]
    values = {w.name: spec.initial_value(w, CPU) + size * torch.randn(w.shape, generator=generator) for w in trained}
    if model.lora:
        values |= {name: size * torch.randn(own.shape, generator=generator) for name, own in values.items()}
        values[BASE_FINGERPRINT] = spec.initial_value(fingerprinted_weight(model), CPU)[0].to(dtype)
    draft = store.draft(step)
    pieces = [Piece(name, tuple(own.shape), (0,) * own.dim(), own) for name, own in values.items()]
    write_index(draft.tensors, write_pieces(draft.tensors, 0, pieces))
    write_model_files(draft, model, config.policy.precision, Tokenizer(config.policy.tokenizer, None).hf, (0, 7))
    draft.write_state(Progress(step), config.settings())
    store.commit(draft, step)
    return values


def assert_same_start(ours, theirs):
    rng = random.Random(0)
    assert ours.model.weights == theirs.model.weights and ours.model.end_tokens == theirs.model.end_tokens
    assert ours.unused_weights == theirs.unused_weights
    for weight in ours.model.weights:
        region = tuple(slice(*sorted(rng.sample(range(size + 1), 2))) for size in weight.shape)
        assert torch.equal(ours.initial_value(weight, CPU, region), theirs.initial_value(weight, CPU)[region]), weight


def errors(*overrides):
    return "\n".join(f"{p.key}: {p.cause} {p.remedy}" for p in Subject(TINY, overrides).diagnose().errors)


@pytest.fixture(scope="module")
def small(tmp_path_factory, checkpoints):
    """The overrides for a model of one layer, and a run of it."""
    run, base = tmp_path_factory.mktemp("small") / "run", [*on_checkpoint(checkpoints["llama"]), SMALL]
    save(run, *base, f"policy.tokenizer.chat_template='{TEMPLATE}'")
    return base, run


@pytest.fixture
def run(small, tmp_path):
    return shutil.copytree(small[1], tmp_path / "run")


@pytest.mark.parametrize(
    "family", ["qwen2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("glm5.2", "gpt-oss", "qwen3.5"))]
)
def test_any_region_of_a_checkpoint_is_that_of_its_export(checkpoints, tmp_path, monkeypatch, family):
    monkeypatch.setattr(tensor_format, "BLOCK_BYTES", 12000)
    save(tmp_path / "run", *on_checkpoint(checkpoints[family]))
    export(tmp_path / "run", tmp_path / "out")
    spec = start(tmp_path / "run")
    assert_same_start(spec, of_export(tmp_path / "out"))
    assert bool(spec.unused_weights) == (family == "glm5.2")  # its MTP layer


def test_the_tokenizer_the_template_and_the_stop_tokens_carry_over(run):
    spec = start(run)
    assert Tokenizer(spec.config.tokenizer, None).hf.chat_template == TEMPLATE
    assert {0, 7} <= set(spec.model.end_tokens)


@pytest.mark.parametrize(("name", "merged"), [("run_format_1/saved", False), ("adapters_format_1/run", True)])
def test_format_1_is_a_model_too(tmp_path, monkeypatch, name, merged):
    monkeypatch.chdir(tmp_path)
    export(FIXTURES / name, tmp_path / "out", merged=merged)
    assert_same_start(start(FIXTURES / name), of_export(tmp_path / "out"))


@pytest.mark.parametrize("precision", [[], [BF16]])
def test_another_adapter_or_none_gets_the_merged_export(small, tmp_path, precision):
    save(tmp_path / "run", *small[0], *ADAPTER, *precision)
    export(tmp_path / "run", tmp_path / "out", merged=True)
    assert_same_start(start(tmp_path / "run", *precision), of_export(tmp_path / "out", *precision))
    other = [*lora(dim=4), *precision]
    assert_same_start(start(tmp_path / "run", *other), of_export(tmp_path / "out", *other))
    served = start(tmp_path / "run", *ADAPTER, *precision, may_go_on=False)
    assert_same_start(served, of_export(tmp_path / "out", *ADAPTER, *precision))


def test_the_same_adapter_goes_on_from_its_factors_on_its_base(checkpoints, tmp_path):
    adapter = lora(dim=2, target_modules="[o_proj,lm_head]")  # which unties this family's head
    base = [*on_checkpoint(checkpoints["qwen2"]), *adapter]
    factors = save(tmp_path / "first", *base)
    spec, first = start(tmp_path / "first", *adapter), spec_of(*base)
    assert spec.continues_adapter
    for factor in spec.model.lora.factors(spec.model.weights):
        assert torch.equal(spec.initial_value(factor, CPU), factors[factor.name])
    assert all(torch.equal(spec.initial_value(w, CPU), first.initial_value(w, CPU)) for w in spec.model.weights)

    save(tmp_path / "second", f"policy.model_name={tmp_path}/first", *adapter, step=2)
    export(tmp_path / "second", tmp_path / "out", adapter=True)
    assert f'"{checkpoints["qwen2"]}"' in (tmp_path / "out" / "adapter_config.json").read_text()
    config = load_config(TINY, [f"policy.model_name={tmp_path}/second"])
    needed = {f"{tmp_path}/second/step_2", f"{tmp_path}/first/step_1", str(checkpoints["qwen2"])}
    assert needed <= {path.name for path in paths_of(config, {}, Path())}
    assert "Remove one of the two" in errors(
        f"policy.model_name={tmp_path}/first", *adapter, "policy.megatron_cfg.peft.restore_from=a/b"
    )


def test_an_adapter_on_a_whole_checkpoint_is_exported_with_that_base(run, tmp_path):
    factors = save(tmp_path / "next", f"policy.model_name={run}", *ADAPTER)
    export(run, tmp_path / "whole")
    export(tmp_path / "next", tmp_path / "out")
    export(tmp_path / "next", tmp_path / "merged", merged=True)
    whole, base, merged = (read_tensors(tmp_path / name) for name in ("whole", "out/base", "merged"))
    assert whole.keys() == base.keys() and all(torch.equal(whole[name], base[name]) for name in whole)
    module = "model.layers.0.self_attn.o_proj"
    change = 16 * factors[f"{module}.lora_B.weight"].double() @ factors[f"{module}.lora_A.weight"].double()
    torch.testing.assert_close(merged[f"{module}.weight"], (whole[f"{module}.weight"] + change).float())


def test_a_merge_that_would_round_away_or_has_another_base_is_refused(run, tmp_path):
    export(run, tmp_path / "base")
    save(tmp_path / "next", *on_checkpoint(tmp_path / "base"), *ADAPTER, size=1e-4)
    start(tmp_path / "next")
    start(tmp_path / "next", BF16, *ADAPTER)
    with pytest.raises(UserError, match="would survive a bfloat16 merge"):
        start(tmp_path / "next", BF16)
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(UserError, match="its base cannot be read"):
        start(tmp_path / "next")
    save(tmp_path / "other", f"policy.model_name={run}")
    export(tmp_path / "other", tmp_path / "base")
    with pytest.raises(UserError, match="other base weights"):
        start(tmp_path / "next")


@pytest.mark.parametrize("adapter", [[], ADAPTER])
def test_a_reward_model_gets_a_new_head_once_and_then_keeps_it(run, tmp_path, adapter):
    assert start(run, recipe=RM).model.has_new_head
    trained = save(tmp_path / "rm", f"policy.model_name={run}", *adapter, recipe=RM)
    for overrides in ([], ADAPTER):
        spec = start(tmp_path / "rm", *overrides, recipe=RM)
        (head,) = (weight for weight in spec.model.weights if weight.name == SCORE_HEAD)
        assert torch.equal(spec.initial_value(head, CPU), trained[SCORE_HEAD])
    assert "It is a reward model" in errors(f"policy.model_name={tmp_path}/rm")


def test_a_checkpoint_overrules_only_an_inherited_random_init(run):
    assert not start(run).config.random_init
    assert "would be replaced by random ones" in errors(f"policy.model_name={run}", "policy.random_init=true")


@pytest.mark.parametrize("key", ["policy", "value"])
def test_a_critic_starts_from_a_checkpoint_too(run, key):
    config = load_config(PPO, [f"{key}.model_name={run}"])
    assert (config.critic.model_name, config.critic.random_init) == (f"{run}/step_1", False)
    assert config.policy.random_init == (key == "value")
    assert f"{run}/step_1" in [path.name for path in paths_of(config, {}, Path())]


@pytest.mark.slow
def test_prepare_reads_an_offline_recipes_rows_and_the_other_models(run, tmp_path, caplog):
    caplog.set_level("INFO")
    overrides = [f"policy.model_name={run}", "data.train.max_samples=128", "policy.tokenizer.name=bytes"]
    for recipe, more in ((RM, []), (PPO, [f"value.model_name={run}/step_1/"])):
        config = load_config(recipe, [*overrides, "policy.max_total_sequence_length=64", *more])
        fetch_inputs(config, make_plan(config).model, checksums=False)
    save(tmp_path / "rm", *overrides, "policy.max_total_sequence_length=64", recipe=RM)
    config = load_config(TINY, [f"env.letters={{_override_:true,model_name:{tmp_path}/rm}}"])
    fetch_inputs(config, make_plan(config).model, checksums=False)
    assert f"reward model {tmp_path}/rm/step_1: " in caplog.text
    assert "120 rows, and 8 for validation" in caplog.text
    assert f"critic       {run}/step_1/: " in caplog.text and f"of the checkpoint {run}/step_1;" in caplog.text


def test_a_run_stays_with_the_step_and_the_weights_that_it_began_with(small, run, tmp_path):
    own = [f"policy.model_name={run}", f"checkpointing={{enabled:true,checkpoint_dir:{tmp_path}/next}}"]
    save(tmp_path / "next", *own)
    save(run, *small[0], step=2)
    assert start(run).config.model_name == f"{run}/step_2"
    for overrides in (own, [own[0], f"checkpointing.resume_from={tmp_path}/next"]):
        policy = load_config(TINY, overrides).policy
        assert policy.model_name == policy.tokenizer.name == f"{run}/step_1"
    assert not errors(*own)
    shutil.rmtree(run / "step_1")
    assert errors(*own).count("keep_top_k has deleted it. That run has step_2") == 1
    save(run, *small[0], size=0.1)
    assert "no longer holds the weights that this run began with" in errors(*own)


def test_a_run_never_writes_to_the_earlier_one(small, run):
    for override in (f"checkpointing={{enabled:true,checkpoint_dir:{run}}}", f"logger.log_dir={small[1]}-logs"):
        assert "never writes to an earlier one" in errors(f"policy.model_name={run}", override)


@pytest.mark.parametrize(
    ("pattern", "keep", "message"),
    [
        ("training_info.json", None, "unfinished checkpoint"),
        ("config.yaml", None, "is damaged"),
        ("**/config.json", 0.5, "has changed since it was saved"),
        ("**/index.jsonl", 0.5, "is damaged: index.jsonl"),
        ("**/__0_0.distcp", 0.5, "is cut short"),
    ],
)
def test_damage_is_named_before_anything_starts(run, pattern, keep, message):
    (file,) = (run / "step_1").glob(pattern)
    content = file.read_bytes()
    file.write_bytes(content[: int(len(content) * keep)]) if keep else file.unlink()
    assert message in errors(f"policy.model_name={run}")


def test_an_unfinished_save_is_no_model(run):
    (run / "step_1").rename(run / "tmp_step_1")
    assert "holds no finished checkpoint" in errors(f"policy.model_name={run}")
    assert "unfinished checkpoint" in errors(f"policy.model_name={run}/tmp_step_1")
