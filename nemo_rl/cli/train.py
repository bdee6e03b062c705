from nemo_rl.cli.options import ConfigOption, Overrides, planned_recipe


def train(overrides: Overrides = None, config: ConfigOption = "grpo_math_1B") -> None:
    """Train with GRPO, or resume."""
    with planned_recipe(config, overrides or ()) as (settings, plan):
        from nemo_rl.algorithms import setup  # torch comes with it, so only once the recipe is known to be sound

        setup.train(settings, plan)
