from nemo_rl.cli.options import ConfigOption, Overrides, planned_recipe


def train(overrides: Overrides = None, config: ConfigOption = "grpo_math_1B") -> None:
    """Train with GRPO, or resume."""
    with planned_recipe(config, overrides or ()) as (settings, plan):
        from nemo_rl.algorithms import serving, setup  # torch comes with them, so only once the recipe is sound

        (serving.generate_only if settings.grpo.rollout_dumps.generate_only else setup.train)(settings, plan)
