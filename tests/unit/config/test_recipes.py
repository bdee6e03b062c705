import subprocess
import sys

import pytest
import yaml

from nemo_rl.config import load_config
from nemo_rl.config.paths import CONFIGS
from nemo_rl.config.recipe import load_recipe
from nemo_rl.config.reference import pages
from nemo_rl.errors import UserError
from tests.support.recipes import ROOT, TINY, tiny

DATA = "data: {train: {dataset_name: Sums}}\n"


@pytest.fixture
def write(tmp_path):
    def write(text, name="run.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def message(recipe, *overrides):
    with pytest.raises(UserError) as caught:
        load_config(recipe, overrides)
    return str(caught.value)


def test_later_parents_win_and_the_child_wins_last(write):
    write(DATA + "grpo: {seed: 1, val_period: 1, max_num_steps: 1}", "base/root.yaml")
    write("defaults: root.yaml\npolicy: {generation: {stop_token_ids: [1, 2], top_k: 5}}", "base/a.yaml")
    write("grpo: {seed: 2, val_period: 2}\npolicy: {generation: {stop_token_ids: [3], top_k: null}}", "b.yaml")
    config = load_config(write("defaults: [base/a.yaml, b.yaml]\ngrpo: {seed: 3}"))
    assert (config.grpo.seed, config.grpo.val_period, config.grpo.max_num_steps) == (3, 2, 1)
    assert (config.policy.generation.stop_token_ids, config.policy.generation.top_k) == ((3,), None)


def test_a_nested_override_marker_replaces_the_section(write):
    config = load_config(write(f"defaults: {TINY}\ndata:\n  train: {{_override_: true, dataset_name: Sums}}"))
    assert (config.data.train[0].env_name, config.data.train[0].split_validation_size) == ("math", 0)


def test_scalars_read_as_in_omegaconf(write):
    text = "policy: {megatron_cfg: {optimizer: {lr: 1e-6}}, max_grad_norm: None}\nlogger: {wandb: {name: 2026-01-02}}"
    config = load_config(write(DATA + text))
    assert (config.policy.megatron_cfg.optimizer.lr, config.policy.max_grad_norm) == (1e-6, None)
    assert config.logger.wandb.name == "2026-01-02"


def test_interpolation_is_late_and_reaches_defaults(write, monkeypatch):
    monkeypatch.setenv("STEPS", "7")
    text = """
grpo:
  max_num_steps: ${oc.env:STEPS}
  val_period: ${add:${.seed},1}
  val_start_at: ${max:${div:${.seed},2},3}
  max_val_samples: ${mul:${.num_prompts_per_step},2}
"""
    config = load_config(write(DATA + text), ["grpo.seed=10", "policy.generation.temperature=0.5"])
    grpo = config.grpo
    assert (grpo.max_num_steps, grpo.val_period, grpo.val_start_at, grpo.max_val_samples) == (7, 11, 5, 64)
    assert config.policy.generation.val_temperature == 0.5


def test_a_missing_value_can_be_filled_later(write):
    recipe = write(DATA + "policy:\n  model_name: ???")
    assert "run.yaml:3: policy.model_name = ???\n  This key has no value yet" in message(recipe)
    assert load_config(recipe, ["policy.model_name=a/b"]).policy.tokenizer.name == "a/b"


def test_the_override_grammar():
    assert tiny("+grpo.seed=1").grpo.seed == 1
    assert tiny("++grpo.max_num_steps=3", "++grpo.seed=4").grpo.max_num_steps == 3
    assert tiny("~grpo.val_period").grpo.val_period == 10
    merged = tiny("grpo={seed:5}").grpo
    assert (merged.seed, merged.val_period) == (5, 20)
    assert tiny("+policy.generation.vllm_kwargs.a.b=[1,x]").policy.generation.vllm_kwargs == {"a": {"b": [1, "x"]}}
    listed = tiny("data.train=[{dataset_name:Sums},{dataset_name:Sums}]", "data.train.1.seed=9")
    assert [source.seed for source in listed.data.train] == [None, 9]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("+grpo.max_num_steps=3", "already sets"),
        ("~grpo.seed", "does not set"),
        ("policy.generation.vllm_kwargs.x=1", "Write +policy.generation.vllm_kwargs.x"),
        ("grpo.seed=1,2", "sweep"),
        ("grpo.seed", "not an override"),
        ("grpo.sed=1", "Did you mean grpo.seed?"),
        ("ratio_clip_max=0.3", "It belongs at loss_fn.ratio_clip_max"),
        ("ratio_clip_mx=0.3", "Did you mean loss_fn.ratio_clip_max?"),
        *(
            (f"++policy.megatron_cfg.peft.{name}=32", f"Did you mean policy.megatron_cfg.peft.{meant}?")
            for name, meant in [("r", "dim"), ("rank", "dim"), ("lora_rank", "dim"), ("lora_alpha", "alpha")]
        ),
        *((f"++grpo.{name}=32", "Remove it") for name in ("r", "rank")),  # not optimizer.lr, or data.train
        ("env.letters.timeout=3", "Did you mean env.letters.timeout_s?"),
        ("data.train.dataset=x", "Did you mean data.train.dataset_name?"),
        ("data.train.dataset_name=gsm", "'GSM8K'"),
        ("grpo.max_num_steps=true", "not a switch"),
        ("grpo.max_num_steps=1.5", "integer"),
        ("policy.max_grad_norm=nan", "finite"),
        ("grpo=3", "a section, not a value"),
        ("grpo.seed=${grpo.nope}", "not found"),
        ("grpo.seed=${grpo.seed}", "grpo.seed"),
        ("grpo.adv_estimator.normalize_rewards=false", "conflicts with grpo.normalize_rewards"),
        ("policy.train_global_batch_size=100", "do not divide"),
        ("policy.generation={backend:vllm,vllm_cfg:{max_model_len:8}}", "cannot hold"),
        ("loss_fn.sequence_level_importance_ratios=true", "Set loss_fn.token_level_loss to false"),
        ("loss_fn.truncated_importance_sampling_type=icepop", "bound is missing"),
        ("loss_fn.truncated_importance_sampling_ratio=2", "No kind of truncation"),
        ("loss_fn={use_cispo:true,ratio_clip_c:3}", "CISPO cannot"),
        ("grpo.async_grpo.enabled=true", "devices of their own"),
        ("+async_rl={sampler:{name:windowed,max_lookahead_versions:0}}", "Set max_staleness_versions instead"),
        ("logger.mlflow_enabled=true", "Refused"),
        ("data.train.input_key=mine", "no meaning for CommonestLetter"),
        ("data.validation={dataset_name:Sums,split_validation_size:0.1}", "no meaning"),
        ("data.train.env_name=nope", "no environment called nope"),
        ("data.train.prompt_file=nope.txt", "no file nope.txt"),
    ],
)
def test_a_mistake_names_its_place_and_remedy(override, expected):
    text = message(TINY, override)
    assert text.startswith("command line: ") and expected in text


def test_all_mistakes_come_at_once_each_with_its_line(write):
    recipe = write(
        DATA
        + "grpo:\n  num_prompt_per_step: 4\n  normalize_rewards: false\n  adv_estimator: {normalize_rewards: true}\n"
        "policy:\n  max_total_sequence_length: long\n  model_name: ${nope}\n"
    )
    headings = [
        part.splitlines()[0].removeprefix(str(recipe)) for part in message(recipe, "grpo.seed=-1").split("\n\n")
    ]
    assert headings == [
        ":3: grpo.num_prompt_per_step = 4",
        ":5: grpo.adv_estimator.normalize_rewards = true",
        ":7: policy.max_total_sequence_length = long",
        ":8: policy.model_name = ${nope}",
        "command line: grpo.seed = -1",
    ]


def test_a_mistake_in_a_parent_names_the_parent(write):
    parent = write(DATA + "grpo:\n  sed: 1", "parent.yaml")
    assert message(write("defaults: parent.yaml")).startswith(f"{parent}:3: grpo.sed = 1\n  This is an unknown key.")


def test_inert_keys_are_listed(write):
    recipe = load_recipe(write(DATA + "policy: {dtensor_cfg: {enabled: false, x: 1}}\ndata_plane: {enabled: true}"))
    assert list(recipe.inert) == ["policy.dtensor_cfg", "data_plane"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_a_clean_one(tmp_path, encoding):
    (tmp_path / "run.yaml").write_bytes((DATA + "\ngrpo:\n  seed: 5\n").replace("\n", "\r\n").encode(encoding))
    assert load_config(tmp_path / "run.yaml").grpo.seed == 5


def bomb(first, link):
    return f"a0: {first}\n" + "".join(f"a{i}: " + link.format(i=i, last=i - 1) + "\n" for i in range(1, 40))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "holds no keys"),
        ("grpo:\n\tseed: 1", "run.yaml:2: not valid YAML"),
        ("grpo:\n  seed: 1\n  seed: 2", "run.yaml:3: grpo.seed is already set on line 2"),
        ("grpo.seed: 1", "cannot hold a dot"),
        ("defaults: run.yaml", "inherit from each other"),
        ("defaults: gone.yaml", "run.yaml:1: defaults: gone.yaml: no such recipe"),
        ("grpo: {seed: 1}", "data.train"),
        ("a: " + "[" * 3000, "nested more than"),
        ("a: &a [*a]", "nested more than"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (bomb("&a0 [x, x]", "&a{i} [*a{last}, *a{last}, *a{last}]"), "aliases included"),
        (bomb("xx", '"${{a{last}}}${{a{last}}}"'), "expands"),
        (bomb("[1]", '["${{a{last}}}", "${{a{last}}}"]'), "expands"),
        ("# " + "x" * 300_000, "larger than"),
    ],
    ids=lambda value: value[:16],
)
def test_a_broken_file_is_refused(write, text, expected):
    assert expected in message(write(text))


@pytest.mark.parametrize("path", sorted(CONFIGS.rglob("*.yaml")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_shipped_recipe_loads_by_any_name_and_survives_being_logged(path, write):
    config = load_config(path.stem)
    assert config == load_config(path.relative_to(CONFIGS)) == load_config(path)
    assert load_config(write(yaml.safe_dump(config.settings()))).settings() == config.settings()


def test_a_mistake_exits_with_2_before_torch_is_imported():
    code = "import sys, atexit, nemo_rl.cli.main as m; atexit.register(lambda: print('torch' in sys.modules)); m.main()"
    for mistake in ("grpo.sed=1", "policy.megatron_cfg.tensor_model_parallel_size=3"):
        result = subprocess.run(
            [sys.executable, "-c", code, "train", "--config", TINY, mistake], capture_output=True, text=True
        )
        assert (result.returncode, result.stdout) == (2, "False\n")
        assert result.stderr.startswith("command line: ") and "Traceback" not in result.stderr


def test_the_pages_that_list_keys_are_current():
    assert all(path.read_text() == text for path, text in pages(ROOT / "docs").items())


def test_a_secret_reaches_the_reward_and_not_the_logs(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "correct-horse")
    config = tiny("+env.letters.options.header='Bearer ${oc.env:JUDGE_API_KEY}'")
    assert config.env["letters"].options == {"header": "Bearer correct-horse"}
    assert config.settings()["env"]["letters"]["options"] == {"header": "Bearer ${oc.env:JUDGE_API_KEY}"}


BF16, GSPO = "policy.precision=bfloat16", "loss_fn={sequence_level_importance_ratios:true,token_level_loss:false}"


@pytest.mark.parametrize(
    ("overrides", "is_on"),
    [
        ([], False),
        ([BF16], True),
        (["policy.generation={backend:vllm,vllm_cfg:{precision:bfloat16}}"], True),
        (["policy.generation.vllm_cfg.precision=fp8", GSPO], True),
        (["grpo.async_grpo.enabled=true", "policy.generation.colocated.enabled=false"], True),
        ([BF16, GSPO], False),
        ([BF16, "loss_fn.use_importance_sampling_correction=false"], False),
    ],
)
def test_importance_correction_is_on_wherever_sampler_and_trainer_differ(overrides, is_on):
    settings = load_config(TINY, overrides).settings()
    assert settings["loss_fn"]["use_importance_sampling_correction"] is is_on
