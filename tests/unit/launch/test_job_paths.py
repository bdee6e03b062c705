"""`nemo-rl submit --container`, from the folder work/, with far/ beside it."""

import shutil

import pytest

from nemo_rl.cli.submit import submit
from nemo_rl.config import load_config
from nemo_rl.config.paths import locate
from nemo_rl.errors import UserError
from nemo_rl.launch.job_paths import paths_of
from tests.support.recipes import TINY
from tests.unit.launch.test_submit import home  # noqa: F401

SAVES = "checkpointing.enabled=true checkpointing.checkpoint_dir="


@pytest.fixture
def send(home, monkeypatch):  # noqa: F811
    for name in ("work/model", "far/deep", "other"):
        (home / name).mkdir(parents=True)
    (home / "far/rows.jsonl").write_text('{"input": "a", "output": "b"}')
    (home / "work/out").symlink_to("../far")
    (home / "alias").symlink_to("far")
    model = locate(load_config(TINY).policy.model_name)
    shutil.copy(model / "config.json" if model.is_dir() else model, home / "far/blob")
    (home / "work/model/config.json").symlink_to("../../far/blob")
    monkeypatch.chdir(home / "work")

    def send(overrides, mounts="", **options):
        overrides, mounts = overrides.replace("@", str(home)).split(), mounts.replace("@", str(home)).split()
        submit(TINY, overrides, time="5", container="a.sqsh", mounts=mounts, **options)

    return send


@pytest.mark.parametrize(
    ("overrides", "mounts", "cause", "folder"),
    [
        (SAVES + "@/far/run", "@/fa:@/fa", "would vanish", "far"),
        (SAVES + "../far/run", "", "would vanish", "far"),
        (SAVES + "out/run", "", "would vanish", "far"),
        (SAVES + "'~/far/deep'", "", "would vanish", "far/deep"),
        (SAVES + "@/alias/run", "@/far:@/far", "would vanish", "alias"),
        (SAVES + "@/far/run", "@/far:/elsewhere", "would vanish", "far"),
        (SAVES + "@/far/run", "tmpfs:@/far", "would vanish", "far"),
        (SAVES + "@/far/run", "@/other,@/far:@/far:rprivate+ro", "read-only", "far"),
        ("logger.log_dir=@/far", "@/other:@/far", "not this machine's", "far"),
        ("+grpo.rollout_dumps.write_dir=@/far/dumps", "", "would vanish", "far"),
        ("+data.train.data_path=@/far/rows.jsonl", "", "could not read", "far"),
        ("policy.model_name=model", "", "blob is not mounted", "far"),
    ],
)
def test_a_path_that_the_container_lacks_is_refused_and_the_named_mount_mends_it(
    send, tmp_path, overrides, mounts, cause, folder
):
    key, mount = overrides.split()[-1].partition("=")[0].lstrip("+"), f"{tmp_path / folder}:{tmp_path / folder}"
    with pytest.raises(UserError, match=f"^command line: {key} .*\n.*{cause}.*\n  Add --mounts {mount},.*$"):
        send(overrides, mounts, dry_run=True)
    send(overrides, f"{mounts} {mount}", dry_run=True)


@pytest.mark.parametrize(
    ("overrides", "mounts"),
    [
        ("checkpointing.checkpoint_dir=@/far/never-saved", ""),
        ("+data.train.data_path=/only/in/the/image.jsonl", ""),
        ("+data.train.data_path=@/far/rows.jsonl", "@/far:@/far:ro"),
        ("+data.train.prompt_file=examples/prompts/cot.txt", ""),
    ],
)
def test_what_needs_no_further_mount(send, overrides, mounts):
    send(overrides, mounts, dry_run=True)


def test_a_read_only_mount_over_the_working_folder_is_refused_before_anything_is_written(send, tmp_path):
    before = set(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=r"snapshots\n.*read-only"):
        send("", "@:@:ro")
    assert set(tmp_path.rglob("*")) == before


def test_logs_under_a_mounts_target_are_recorded_at_its_source_and_a_tilde_keeps_its_meaning(send, tmp_path):
    send(f"logger.log_dir=@/target/run {SAVES}'~/other/run'", "@/far:@/target @/other")
    assert (tmp_path / "far/run/submission.json").exists() and not (tmp_path / "target").exists()
    assert f"export NEMO_RL_HOME={tmp_path}\n" in next(tmp_path.rglob("continue.sh")).read_text()


def test_every_input_of_a_recipe_is_looked_at(tmp_path):
    (file := tmp_path / "a.jinja").touch()
    keys = ["policy.model_name", "policy.tokenizer.name", "policy.tokenizer.chat_template"]
    keys += ["policy.megatron_cfg.peft.restore_from", "grpo.rollout_dumps.read_dir"]
    keys += ["data.train.prompt_file", "data.train.system_prompt_file"]
    values = dict.fromkeys(keys, str(file)) | {"policy.model_name": str(tmp_path)}
    config = load_config(TINY, ["+policy.megatron_cfg.peft.enabled=true", *(f"++{k}={v}" for k, v in values.items())])
    env = {"HF_HOME": str(tmp_path)}
    assert {path.key for path in paths_of(config, env, tmp_path)} == {"logger.log_dir", *keys}

    teacher = "on_policy_distillation.teacher_model_by_agent_name.letters"
    config = load_config("distillation-glm5.2-tiny-1n0g-megatron", [f"++{teacher}={tmp_path}", "policy.model_name=a/b"])
    assert {teacher, "HF_HOME"} < {path.key for path in paths_of(config, env, tmp_path)}
