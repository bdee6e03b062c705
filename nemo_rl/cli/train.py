import gc
import sys
from contextlib import nullcontext
from typing import Annotated

import typer

from nemo_rl.cli.options import ConfigOption, MultirunOption, Overrides, planned_recipe
from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.distillation import DISTILLATION
from nemo_rl.tracking.phases import phase


def train(
    overrides: Overrides = None,
    config: ConfigOption = "grpo_math_1B",
    multirun: MultirunOption = False,
    needs_teacher: Annotated[bool, typer.Option("--needs-teacher", hidden=True)] = False,
    algorithm: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Train with the recipe's algorithm, or resume."""

    def check(settings: Config) -> None:
        if algorithm not in (None, settings.algorithm):
            cause = f"run_{algorithm}.py was given a recipe for {settings.algorithm}."
            raise refuse(settings.algorithm, cause, f"Give the recipe the section {algorithm}, or use nemo-rl train.")
        if needs_teacher and not settings.on_policy_distillation.enabled:
            remedy = "Turn it on and name a teacher, as docs/algorithm.md shows, or use run_grpo.py."
            raise refuse(f"{DISTILLATION}.enabled", "This recipe has no teacher to distil from.", remedy)

    if multirun:
        from nemo_rl.cli.multirun import run_sweep

        run_sweep(config, overrides or (), check)
        return
    with planned_recipe(config, overrides or ()) as (settings, plan):
        check(settings)
        is_imported = "nemo_rl.algorithms.train" in sys.modules  # as in a sweep
        with nullcontext() if is_imported else phase("importing torch and Ray"):  # only once the recipe is sound
            from nemo_rl.algorithms.generate_only import generate_only
            from nemo_rl.algorithms.train import train as run

        gc.freeze()  # when its object store fills, Ray has us search everything else for garbage, several times a step
        (generate_only if settings.at("grpo.rollout_dumps.generate_only") else run)(settings, plan)
