"""policy.model_family, with Mistral, which has no file in the package."""

import json
import shutil
from dataclasses import replace

import pytest

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.rehearsal.miniature import shrink
from nemo_rl.checking.rehearsal.run import launches_of
from nemo_rl.launch.user_code import find_functions
from nemo_rl.models.model import read_model
from tests.support import one_process
from tests.support.distillation import DISTILLING, TEACHERS
from tests.support.models import BRIDGED, FAMILIES, load_reference, random_samples, read_tensors, reference_logprobs
from tests.support.recipes import ROOT, SHORT, TINY, megatron, on_checkpoint, read_metrics, series, tiny

KEY, EXAMPLE = "policy.model_family", ROOT / "examples" / "custom" / "mistral_family.py"
MISTRAL = f"{KEY}='{EXAMPLE}:mistral'"
TASK = ["env.letters.reward=nemo_rl.environments.toy.coin_flip", "policy.max_total_sequence_length=80"]
TASK += ["policy.generation.max_new_tokens=6", *megatron(optimizer="{lr:1e-3}")]


def named(folder, **changes):
    config = BRIDGED["mistral"] | {"architectures": ["MistralForCausalLM"]} | changes
    (folder / "config.json").write_text(json.dumps(config))
    return [f"policy.model_name={folder}", "policy.tokenizer.name=bytes"]


def test_a_built_in_family_can_be_named_by_its_path(tmp_path):
    llama = named(tmp_path, **FAMILIES["llama"])
    by_path = read_model(tiny(*llama, f"{KEY}=nemo_rl.models.llama.llama").policy)
    assert replace(by_path, family=None) == read_model(tiny(*llama).policy)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (None, "There is no file"),
        ("import nothing_of_this_name", "cannot be imported: ModuleNotFoundError"),
        ("other = 1", "cannot be imported: AttributeError"),
        ("def family(config): pass", "takes 1 positional argument"),
        ("def family(config, engine):\n    return 1 / 0", "ZeroDivisionError: division by zero ({file}:2)"),
        ("def family(config, engine): return {}", "It returned {{}}."),
        (
            "from nemo_rl.models import *\ndef family(c, e): return read_decoder(c, 1e-6, attention=None, rope=None)",
            "It failed: AttributeError",
        ),
    ],
)
def test_a_faulty_function_gets_one_error(tmp_path, code, expected):
    file = tmp_path / f"{tmp_path.name}.py"
    if code:
        file.write_text(code)
    (error,) = Subject(TINY, [*named(tmp_path), f"{KEY}='{file}:family'"]).diagnose().errors
    assert error.key == KEY and expected.format(file=file) in error.cause


def test_a_config_must_name_its_class_and_have_one_description(tmp_path):
    (error,) = Subject(TINY, [*named(tmp_path, architectures=None), MISTRAL]).diagnose().errors
    assert "architectures should list" in error.cause
    (error,) = Subject(TINY, [*named(tmp_path), MISTRAL, "policy.megatron_bridge=true"]).diagnose().errors
    assert "describes the model too" in error.cause


def test_a_teacher_has_a_family_of_its_own_in_a_rehearsal_and_a_snapshot(tmp_path):
    named(tmp_path, vocab_size=8)
    key, teacher = "on_policy_distillation.default_teacher_cfg.model_family", f"{TEACHERS}.untrained={tmp_path}"
    (error,) = Subject(DISTILLING, [teacher]).diagnose().errors
    assert f"see {key}" in error.cause
    tokenizer = "on_policy_distillation.default_teacher_cfg.tokenizer_name=examples/models/glm5.2-tiny"
    found = Subject(DISTILLING, [teacher, tokenizer, f"{key}='{EXAMPLE}:mistral'"]).diagnose()
    config = found.recipe.config
    small = config.changed(shrink(config, found.plan, tmp_path, offline=True).changes)
    windows = {plan.teachers[0].model.architecture.window_in(0) for _, plan in launches_of(found.plan, small, 0)}
    assert windows == {16} and [function.key for function in find_functions(config)] == [key]


def test_it_trains_resumes_from_a_moved_file_evaluates_and_exports(checkpoints, tmp_path):
    """The embedded engine is transformers' Mistral, so the mismatch compares our log-probabilities with theirs."""
    first, moved = (shutil.copy(EXAMPLE, tmp_path / f"{name}.py") for name in ("first", "moved"))
    saving = f"checkpointing={{enabled:true,checkpoint_dir:'{tmp_path}/saved'}}"
    run = one_process.training(tmp_path, *SHORT, *on_checkpoint(checkpoints["mistral"]), *TASK, saving)
    one_process.run(*run, f"{KEY}='{first}:mistral'", "grpo.max_num_steps=1")
    first.unlink()
    assert "with --model-family" in one_process.run("export", tmp_path / "saved", tmp_path / "model", status=2).stderr
    assert "Resumed" in one_process.run(*run, f"{KEY}='{moved}:mistral'").stdout
    errors = series(read_metrics(tmp_path), "train/token_mult_prob_error")
    assert len(errors) == 2 and max(errors) < 1.0001

    one_process.run(
        "eval", *run[1:], f"{KEY}='{moved}:mistral'", "--checkpoint", tmp_path / "saved", "grpo.max_val_samples=2"
    )
    one_process.run("export", tmp_path / "saved", tmp_path / "model", "--model-family", f"{moved}:mistral")
    assert read_tensors(tmp_path / "model").keys() == read_tensors(checkpoints["mistral"]).keys()
    models = load_reference(tmp_path / "model"), load_reference(checkpoints["mistral"])
    trained, start = (reference_logprobs(model, random_samples(1)[-1]) for model in models)
    assert type(models[0]).__name__ == "MistralForCausalLM" and 1e-3 < (trained - start).abs().max() < 3


@pytest.mark.parametrize(
    ("changes", "family", "status", "expected"),
    [
        ({}, f"{KEY}=nemo_rl.models.llama.llama", 1, "disagree on the probe"),  # which has no sliding window
        ({"model_type": "novel"}, MISTRAL, 2, "transformers, which has no novel"),
    ],
)
def test_a_run_stops_if_the_engine_has_another_model_or_none(tmp_path, changes, family, status, expected):
    assert expected in one_process.failure(tmp_path, *named(tmp_path, **changes), family, *TASK, status=status)
