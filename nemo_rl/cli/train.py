from nemo_rl.cli.options import ConfigOption, Overrides, open_recipe
from nemo_rl.distributed.network import restrict_connections
from nemo_rl.planning.plan import make_plan


def train(overrides: Overrides = None, config: ConfigOption = "grpo_math_1B") -> None:
    """Train with GRPO."""
    recipe = open_recipe(config, overrides)
    with recipe.locating():
        restrict_connections(recipe.config.cluster)
        plan = make_plan(recipe.config)

        from nemo_rl.algorithms import setup  # torch comes with it, so only once the recipe is known to be sound

        setup.train(recipe.config, plan)
