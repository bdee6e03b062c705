"""What comes from the environment stays out of all that is stored, printed or sent."""

import json
import random
import shutil
import string
from urllib.parse import quote

import pytest
import yaml

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.text import paragraphs
from nemo_rl.checking.verdict import judge
from nemo_rl.checkpointing.changes import check_changes
from nemo_rl.checkpointing.checkpoint import Checkpoint, Progress
from nemo_rl.config import load_config, secrets
from nemo_rl.config.metrics import training_metrics
from nemo_rl.config.recipe import load_recipe
from nemo_rl.config.resolved import as_yaml, sources
from nemo_rl.errors import RunError, UserError
from nemo_rl.planning.hardware import GPUS
from nemo_rl.tracking.status import StatusFile
from tests.support import recipes
from tests.support.recipes import ROOT, SHORT, TINY, lora, read_metrics, tiny

MODEL = "examples/models/glm5.2-tiny"
FROM_A_VARIABLE = "policy.model_name=${oc.env:MODEL}"


@pytest.fixture(autouse=True)
def as_a_new_process(monkeypatch):
    monkeypatch.setattr(secrets, "_references", {})
    monkeypatch.setattr(secrets, "_in_use", {})


def test_no_value_of_any_variable_is_stored_or_shown_and_the_stored_recipe_loads_again(tmp_path, monkeypatch):
    draw = random.Random(0)
    places = [
        "+env.letters.options.{name}='{text}'",
        "+env.letters.options.{name}={{deep:[1,'{text}']}}",
        "+policy.tokenizer.chat_template_kwargs.{name}='{text}'",
        "+policy.generation.vllm_kwargs.{name}='{text}'",
        "logger.wandb.entity='https://me:{text}@example.invalid'",
    ]
    for _ in range(6):
        names = [draw.choice(["my_token", "DB_PASS", "x", "Cookie"]) + str(index) for index in range(len(places))]
        values = [
            "Zq" + "".join(draw.choices(string.ascii_letters + "+/=&\"'\\é #", k=draw.randint(3, 40))) + "7"
            for _ in names
        ]
        overrides = ["+env.letters.options.follower=${logger.wandb.entity}"]
        for name, value, place in zip(names, values, places, strict=True):
            monkeypatch.setenv(name, value)
            overrides.append(place.format(name=name, text=draw.choice(["", "Bearer "]) + f"${{oc.env:{name}}}"))
        recipe = load_recipe(TINY, overrides)
        assert recipe.config.env["letters"].options[names[0]].endswith(values[0])
        Checkpoint(tmp_path).write_state(Progress(), recipe.config.settings())
        quoted = " ".join(f"{value} {value!r} ?key={quote(value, '')}" for value in values)
        with pytest.raises(RunError), StatusFile(tmp_path, 1).recording_failure():
            raise RunError(quoted)
        shown = [as_yaml(recipe), json.dumps(sources(recipe)), *(path.read_text() for path in tmp_path.iterdir())]
        assert not any("Zq" in text for text in shown), overrides
        assert load_config(tmp_path / "config.yaml") == recipe.config
        assert Checkpoint(tmp_path).settings() == recipe.config.settings()


def test_a_report_shows_no_secret_of_a_mistaken_key(monkeypatch):
    monkeypatch.setenv("my_token", "correct-horse")
    mistakes = ["env.letters.optons={key:'${oc.env:my_token}'}", "data.train.prompt_file=s3://${oc.env:my_token}@a/b"]
    report = "".join(paragraphs(judge(Subject(TINY, mistakes), GPUS["H100"])))
    assert "no file s3://${oc.env:my_token}@a/b" in report and "horse" not in report


def test_other_values_stay_readable(monkeypatch):
    for name, value in {"N": "7", "TYPE": "float32", "SPLIT": "train", "HOME": str(ROOT), "V": "1"}.items():
        monkeypatch.setenv(name, value)
    overrides = ["grpo.seed=${oc.env:N}", "policy.precision=${oc.env:TYPE}", "data.train.split=${oc.env:SPLIT}"]
    overrides += ["+env.letters.options={type:'${oc.env:TYPE}',file:'${oc.env:HOME}/a1',answer_key:solution_text}"]
    settings = tiny(*overrides, "logger.log_dir=v1/${oc.env:V}").settings()
    assert (settings["grpo"]["seed"], settings["policy"]["precision"]) == (7, "float32")
    assert settings["logger"]["log_dir"] == "v1/${oc.env:V}"
    assert list(settings["env"]["letters"]["options"].values()) == [
        "${oc.env:TYPE}",
        "${oc.env:HOME}/a1",
        "solution_text",
    ]
    assert secrets.concealed(text := f"data.train: 7 rows in {ROOT}") == text


def test_a_credential_that_is_typed_out_is_not_stored():
    settings = tiny("+env.letters.options.api_key=sk-typed-out").settings()
    assert settings["env"]["letters"]["options"] == {"api_key": "${oc.env:API_KEY}"}


@pytest.mark.parametrize(
    "name", ["HFTOKEN", "hf_token", "HF_TOKEN_2", "DB_PASS", "MYSQL_PWD", "OPENAI_API_KEY", "SECRET_KEY_BASE"]
)
def test_a_variable_with_a_secrets_name_needs_no_reference(monkeypatch, name):
    monkeypatch.setenv(name, "correct-horse\n")
    assert secrets.concealed("a?key=correct-horse&b") == f"a?key=${{oc.env:{name}}}&b"


@pytest.mark.parametrize(
    "name",
    [
        "HF_TOKEN_PATH",
        "TIKTOKEN_ENCODINGS_BASE",
        "TOKENIZERS_PARALLELISM",
        "MAX_TOKENS",
        "PWD",
        "SSH_AUTH_SOCK",
        "PATH",
    ],
)
def test_a_name_that_only_resembles_one_is_left_alone(name):
    assert not secrets.is_secret(name, "/some/where")


def test_a_resume_notices_what_a_variable_names_now_and_not_a_new_key(tmp_path, monkeypatch):
    checkpoint = Checkpoint(shutil.copytree(ROOT / "tests/fixtures/format_1/step_2", tmp_path / "step_2"))
    recipe = shutil.copy(checkpoint.folder / "config.yaml", tmp_path)

    def changes(*overrides):
        found = Subject(recipe, overrides).diagnose()
        return check_changes(checkpoint, found.recipe.config.settings(), found.model)

    monkeypatch.setenv("MODEL", MODEL)
    assert changes(FROM_A_VARIABLE) == changes()  # it holds the path itself

    monkeypatch.setenv("my_token", "correct-horse")
    overrides = [FROM_A_VARIABLE, "+env.letters.options.key=${oc.env:my_token}"]
    checkpoint.write_state(checkpoint.progress(), load_config(recipe, overrides).settings())
    stored = yaml.safe_load((checkpoint.folder / "config.yaml").read_text())
    assert stored["policy"]["model_name"] == "${oc.env:MODEL}" and list(stored["environment_digests"]) == ["MODEL"]
    monkeypatch.setenv("my_token", "battery-staple")
    assert changes(*overrides) == [] and checkpoint.base_name() == MODEL

    monkeypatch.setenv("MODEL", str(shutil.copytree(ROOT / MODEL, tmp_path / "another")))
    with pytest.raises(UserError, match="It changes the model"):
        changes(*overrides)
    monkeypatch.delenv("MODEL")
    with pytest.raises(UserError, match=r"MODEL, which is not set\.\n.*--base"):
        checkpoint.base_name()


REWARD = """
import os, random

def reward(attempt, key):
    if os.path.exists(__file__ + ".fails"):
        raise ConnectionError(f"https://judge.invalid/?a={key}&b={os.environ['JUDGE_API_KEY']}")
    return random.random()
"""


@pytest.mark.slow
@pytest.mark.nightly
def test_a_run_resumes_exports_scores_and_fails_with_no_secret_anywhere(tmp_path, monkeypatch):
    variables = {"my_token": "Zq-one-1", "JUDGE_API_KEY": "Zq-two-2", "WANDB_API_TOKEN": "Zq-three", "MODEL": MODEL}
    for name, value in (variables | {"WANDB_MODE": "offline"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "mine.py").write_text(REWARD)
    out, shown = tmp_path / "out", []
    recipe = ["--config", TINY, *SHORT, *lora(), FROM_A_VARIABLE, "logger={wandb_enabled:true,monitor_gpus:false}"]
    recipe += [f"env.letters={{reward:'{tmp_path}/mine.py:reward',options:{{key:'${{oc.env:my_token}}'}}}}"]
    recipe += ["+policy.megatron_cfg.env_vars.FROM_THE_SHELL=Zq-three", "logger.tensorboard_enabled=true"]
    recipe += [f"logger.log_dir={out}", f"checkpointing={{enabled:true,checkpoint_dir:{out}/ck}}"]
    recipe += [f"grpo.rollout_dumps.write_dir={out}/dumps", "grpo.max_val_samples=4", "cluster.in_process=true"]

    def run(*arguments, status=0):
        result = recipes.run([*recipes.NEMO_RL, *map(str, arguments)])
        assert result.returncode == status, result.stdout + result.stderr
        shown.append(result.stdout + result.stderr)
        return shown[-1]

    shown.append(recipes.run([*recipes.NEMO_RL, "check", *recipe, "--resolved", "--json"]).stdout)
    assert json.loads(shown[0])["ok"]
    run("train", *recipe)
    logged = {name.removeprefix("train/") for name in read_metrics(out)[-1] if name.startswith("train/")}
    assert logged <= set(training_metrics(tiny()))
    run("export", out / "ck", tmp_path / "adapter", "--adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == MODEL
    run("eval", *recipe, "--checkpoint", out / "ck")
    (tmp_path / "mine.py.fails").touch()
    output = run("train", *recipe, "grpo.max_num_steps=3", status=1)
    assert "Resumed from" in output and "?a=${oc.env:my_token}&b=${oc.env:JUDGE_API_KEY}" in output
    assert not any("Zq-" in text for text in shown)
    assert [path for path in out.rglob("*") if path.is_file() and b"Zq-" in path.read_bytes()] == []
