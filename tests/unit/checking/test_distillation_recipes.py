"""What is known about a recipe with teachers before anything starts."""

import json
import logging
import shutil

import pytest

from nemo_rl.checking.data import check_data
from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.rehearsal.miniature import shrink
from nemo_rl.checking.rehearsal.passes import launch_keys
from nemo_rl.checking.suggestions import Search
from nemo_rl.checking.verdict import judge
from nemo_rl.config.recipe import load_recipe
from nemo_rl.errors import UserError
from nemo_rl.launch.prepare import fetch_inputs
from nemo_rl.planning.episodes import micro_batch_tokens
from nemo_rl.planning.hardware import GPUS
from nemo_rl.planning.plan import make_plan
from nemo_rl.planning.teacher_memory import teacher_bytes_per_step
from nemo_rl.planning.teachers import teachers_of
from tests.support.distillation import DISTILLING, TEACHERS, TWO_ENVIRONMENTS, distillation, layout_of, taught_by
from tests.support.recipes import ROOT, SHORT, TINY, on_checkpoint, tiny

LARGE, SECTION = "distillation-glm4.7-flash-8n8g-megatron", "on_policy_distillation"
CORRECTION = "loss_fn.use_importance_sampling_correction"
SAMPLED = distillation(kl_over="sampled_token", kl_type="reverse")
SECOND = [*TWO_ENVIRONMENTS, f"+{TEACHERS}.more=examples/models/glm5.2-tiny"]


def verdict_on(recipe, *overrides):
    return judge(Subject(recipe, overrides), GPUS["H100"])


@pytest.mark.parametrize(
    ("overrides", "key", "cause"),
    [
        ([f"+{TEACHERS}.letters=Qwen/Qwen2.5-1.5B"], f"{TEACHERS}.letters", "151936 entries, and the policy's 8"),
        ([f"+{TEACHERS}.leters=a"], f"{TEACHERS}.leters", "No data set uses"),
        ([f"+{TEACHERS}.letters=examples/prompts"], f"{TEACHERS}.letters", "config.json cannot be read"),
        ([f"+{TEACHERS}.letters='~nobody-here/a'"], f"{TEACHERS}.letters", "needs a user"),
        (distillation(strict_agent_name_match=True), TEACHERS, "No teacher scores the responses of letters"),
        (layout_of("other", tp=1), f"{SECTION}.teacher_overrides.other", "no teacher called other"),
        (layout_of("untrained", ep=2), f"{SECTION}.teacher_overrides.untrained.expert_model_parallel_size", "1 ranks"),
        (
            distillation(default_teacher_cfg="{hf_config_overrides:{max_position_embeddings:9}}"),
            "policy.max_total_sequence_length",
            "The teacher's context is 9",
        ),
        (distillation(kl_over="top_k"), f"{SECTION}.topk_logits_k", "all 8 tokens"),
        (distillation(kl_over="sampled_token"), f"{SECTION}.kl_type", "only the reverse"),
        (
            [*SAMPLED, "loss_fn={sequence_level_importance_ratios:true,token_level_loss:false}"],
            "loss_fn.sequence_level_importance_ratios",
            "GSPO has one advantage",
        ),
        (distillation(enabled=False), "grpo.adv_estimator.name", "there is none"),
        (["grpo.adv_estimator.name=grpo"], "grpo.num_generations_per_prompt", "always 0"),
        (["grpo.adv_estimator.name=gdpo"], "grpo.adv_estimator.name", "Refused"),
        ([*SECOND, "grpo.rollout_dumps.read_dir=/tmp"], "grpo.rollout_dumps.read_dir", "which environment"),
        (distillation(non_colocated_teachers="{enabled:true}"), f"{SECTION}.non_colocated_teachers", "Refused"),
        (["teacher={model_name:a}"], "teacher", "set up in `on_policy_distillation`"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " in value else "",
)
def test_a_mistake_has_one_error_under_its_own_key(overrides, key, cause):
    (error,) = Subject(DISTILLING, overrides).diagnose().errors
    assert error.key == key and cause in error.cause


def test_a_teachers_layout_gets_a_verified_fix_in_its_own_keys():
    key = f"{SECTION}.default_teacher_cfg.pipeline_model_parallel_size"
    verdict = verdict_on(LARGE, f"{key}=2", f"{SECTION}.default_teacher_cfg.expert_model_parallel_size=32")
    (error,) = verdict.diagnosis.errors
    assert error.key == key and "reuses layer" in error.cause and "policy." not in error.remedy
    assert error.verified and all(own.startswith(f"{SECTION}.default_teacher_cfg.num_layers") for own in error.verified)


@pytest.mark.parametrize("section", ["null", "{enabled:false,non_colocated_teachers:{enabled:true},novelty:1}"])
def test_a_section_that_is_off_brings_no_teacher(section):
    verdict = verdict_on(TINY, f"{SECTION}={section}")
    assert verdict.ok and not verdict.warnings and not verdict.diagnosis.plan.teachers


@pytest.mark.parametrize(
    ("recipe", "override", "key"),
    [
        (DISTILLING, f"{SECTION}={{kl_over:vocabulary,topk_logits_k:3}}", f"{SECTION}.topk_logits_k"),
        (DISTILLING, "loss_fn.ratio_clip_max=0.3", "loss_fn.ratio_clip_max"),
        (DISTILLING, f"{CORRECTION}=true", CORRECTION),
        (DISTILLING, "grpo.reward_scaling.enabled=true", "grpo.reward_scaling.enabled"),
    ],
)
def test_a_key_that_does_nothing_gets_a_warning(recipe, override, key):
    assert key in {warning.key for warning in verdict_on(recipe, override).warnings}


def test_a_teacher_that_is_elsewhere_is_skipped_by_check_and_not_needed_to_score():
    overrides = [f"+{TEACHERS}.letters=/no/such/teacher"]
    verdict = verdict_on(DISTILLING, *overrides)
    assert not verdict.ok and verdict.diagnosis.unavailable.key == f"{TEACHERS}.letters"
    assert "teacher's" in verdict.skipped[0]
    assert Subject(DISTILLING, overrides, trains=False).diagnose().plan.teachers == ()


def test_entries_that_are_alike_share_a_teacher():
    def environments(*more):
        return [own.environments for own in teachers_of(load_recipe(DISTILLING, [*SECOND, *more]).config)]

    assert environments() == [("letters",), ("more",)]
    assert environments(*layout_of("more", random_init=True)) == [("letters", "more")]


def test_memory_has_the_teachers_weights_and_nothing_to_train_them():
    verdict = verdict_on(LARGE)
    (teacher,), (stage,) = verdict.diagnosis.plan.teachers, verdict.resources.memory.stages
    weights, alone = (
        stage.phases["teacher's pass"]["teacher"],
        verdict_on(LARGE, f"{SECTION}.enabled=false", "grpo.adv_estimator.name=grpo"),
    )
    assert 1 < weights * 64 / (2 * teacher.model.parameters) < 1.4  # what is not an expert has 8 replicas
    for part in ("weights", "optimizer", "gradients"):
        assert stage.phases["training"][part] == alone.resources.memory.stages[0].phases["training"][part]
    assert verdict.resources.memory.node["offloaded teachers"] == pytest.approx(8 * weights)

    whole = verdict_on(LARGE, f"{SECTION}.kl_over=vocabulary")
    assert whole.resources.memory.stages[0].phases["training"]["teacher"] == 154_880 // 2 * 6144 * 2
    assert any("pass through the driver" in warning.cause for warning in whole.warnings)


@pytest.mark.slow
def test_a_teacher_that_does_not_fit_is_warned_of_and_leaves_no_layout_to_suggest():
    subject = Subject(LARGE, [f"{SECTION}.default_teacher_cfg.expert_model_parallel_size=8", "cluster.num_nodes=1"])
    verdict = judge(subject, GPUS["H100"])
    assert any("for teacher's pass" in warning.cause for warning in verdict.warnings)
    assert Search(subject, verdict.diagnosis.recipe.config, verdict.diagnosis.model, GPUS["H100"], None).best() == []


def test_check_and_prepare_refuse_a_tokenizer_with_two_ids_exchanged(tmp_path):
    folder = shutil.copytree(ROOT / "examples/models/glm5.2-tiny", tmp_path / "teacher")
    config = load_recipe(DISTILLING, [f"{TEACHERS}.untrained={folder}", "data.train.max_samples=32"]).config
    model, stored = make_plan(config).model, json.loads((folder / "tokenizer.json").read_text())
    assert check_data(config, model).errors == []
    stored["model"]["vocab"] |= {"a": 4, "b": 3}
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    (error,) = check_data(config, model).errors
    assert error.key == f"{TEACHERS}.untrained" and "Id 3 is 'b' for the teacher, and 'a' for the policy" in error.cause
    with pytest.raises(UserError, match="differs from the policy's in 2 token"):
        fetch_inputs(config, model, checksums=False)


def test_prepare_reads_each_teachers_tensors(checkpoints, tmp_path, caplog, monkeypatch):
    second = shutil.copytree(checkpoints["llama"], tmp_path / "second")
    config = tiny(*on_checkpoint(checkpoints["qwen3"]), *taught_by(checkpoints["qwen3"], second), *SHORT)
    monkeypatch.setattr(logging.getLogger("nemo_rl"), "propagate", True)
    with caplog.at_level(logging.INFO, "nemo_rl"):
        fetch_inputs(config, make_plan(config).model, checksums=True)
    assert f"{second}, with the policy's tokenizer: 39 tensors" in caplog.text
    next(second.glob("*.safetensors")).unlink()
    with pytest.raises(UserError, match=rf"(?s){TEACHERS}.more.*cannot be read"):
        fetch_inputs(config, make_plan(config).model, checksums=True)


def test_a_miniature_keeps_the_teachers_family_and_each_of_its_axes(tmp_path):
    layout = "{context_parallel_size:2,pipeline_model_parallel_size:2,expert_model_parallel_size:32,"
    found = Subject(
        LARGE, distillation(default_teacher_cfg=layout + "num_layers_in_first_pipeline_stage:38}")
    ).diagnose()
    small = found.recipe.config.changed(shrink(found.recipe.config, found.plan, tmp_path, offline=True).changes)
    (teacher,) = (own.read() for own in teachers_of(small))
    plans = [
        make_plan(small.changed(keys))
        for keys in launch_keys(
            found.plan, make_plan(small.changed({"cluster.cpu_ranks": 8})).model.architecture, [teacher.architecture]
        )
    ]
    assert teacher.hf_config["model_type"] == "glm_moe_dsa" and max(own.policy.ranks for own in plans) == 4
    assert {name for own in plans for name, size in own.teachers[0].layout.axes.items() if size > 1} >= {
        "TP",
        "PP",
        "CP",
        "DP",
        "EP",
    }


def test_an_agents_branches_count_towards_the_teachers_scores_and_fill_a_micro_batch():
    agent = "env.letters={reward:null,function:nemo_rl.agents.toy.ask_twice,max_calls:50,max_episode_tokens:960}"
    sizes = ["policy={max_total_sequence_length:48,train_global_batch_size:2}", "policy.generation.max_new_tokens=40"]
    found = Subject(DISTILLING, [agent, *sizes, *SAMPLED]).diagnose()
    config = found.recipe.config
    episodes = config.online.num_prompts_per_step * config.online.num_generations_per_prompt
    assert teacher_bytes_per_step(config, found.plan) == episodes * 960 * 4
    assert micro_batch_tokens(config, found.plan, training=True) == (512, 4)
