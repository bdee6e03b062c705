"""Tiny teachers for a miniature."""

from pathlib import Path
from typing import Any

from nemo_rl.checking.rehearsal.changes import Miniature
from nemo_rl.checking.rehearsal.model import write_config
from nemo_rl.config.paths import locate
from nemo_rl.config.schema.distillation import DISTILLATION, TEACHERS
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.planning.plan import Plan


def shrink_teachers(miniature: Miniature, plan: Plan, folder: Path, vocabulary: int, offline: bool) -> None:
    """Each environment gets an entry of its own. The real tokenizers are compared first, if they can be had."""
    real, size = miniature.real, plan.model.architecture.vocab_size
    folders, families = dict[str, str](), dict[str, Any]()
    for number, planned in enumerate(plan.teachers, start=1):
        teacher, tiny = planned.teacher, folder / f"teacher_{number}"
        ours, theirs = real.policy.tokenizer.name, teacher.config.tokenizer.name
        if offline and not all(name == "bytes" or locate(name).is_dir() for name in (ours, theirs)):
            miniature.replaced.append(f"The tokenizer of {theirs}: the miniature's; `check --data` compares the real.")
        else:
            Tokenizer(real.policy.tokenizer, size).require_same_as(teacher, size)
        description = write_config(miniature, planned.model, vocabulary, [], tiny)
        miniature.replaced.append(f"{teacher.config.model_name}: {description}.")
        for name in teacher.environments:
            folders[name] = str(tiny)
            families[name] = teacher.config.model_dump(include={"model_family"}, exclude_none=True)
    shared = {"random_init": True, "tokenizer_name": miniature.changes["policy.tokenizer.name"]}
    miniature.changes |= {
        TEACHERS: folders,
        f"{DISTILLATION}.default_teacher_alias": None,
        f"{DISTILLATION}.default_teacher_cfg": shared,
        f"{DISTILLATION}.teacher_overrides": families,
    }
    section = real.on_policy_distillation
    if section.kl_over == "top_k" and section.topk_logits_k >= vocabulary:
        key = f"{DISTILLATION}.topk_logits_k"
        miniature.replace(f"{key}: {vocabulary // 2}, for that vocabulary.", {key: vocabulary // 2})
