import gc
from typing import Annotated

import typer

from nemo_rl.cli.options import ConfigOption, Overrides, planned_recipe
from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.distillation import DISTILLATION


def train(
    overrides: Overrides = None,
    config: ConfigOption = "grpo_math_1B",
    needs_teacher: Annotated[bool, typer.Option("--needs-teacher", hidden=True)] = False,
) -> None:
    """Train with GRPO or by distillation, or resume."""
    with planned_recipe(config, overrides or ()) as (settings, plan):
        if needs_teacher and not plan.teachers:
            remedy = "Turn it on and name a teacher, as docs/algorithm.md shows, or use run_grpo.py."
            raise refuse(f"{DISTILLATION}.enabled", "This recipe has no teacher to distil from.", remedy)
        from nemo_rl.algorithms import generate_only, setup  # with torch, so only once the recipe is sound

        gc.freeze()  # when its object store fills, Ray has us search everything else for garbage, several times a step
        (generate_only.generate_only if settings.grpo.rollout_dumps.generate_only else setup.train)(settings, plan)
