"""Training a recipe with the loop that its algorithm has."""

from contextlib import ExitStack

from nemo_rl.algorithms.offline.setup import OfflineLaunch
from nemo_rl.algorithms.setup import OnlineLaunch
from nemo_rl.config import Config
from nemo_rl.errors import RunError, UserError
from nemo_rl.planning.plan import Plan
from nemo_rl.runtime.recovery import Restarts


def train(config: Config, plan: Plan) -> None:
    """When a policy rank fails, the run resumes, just as it would if the command were given again."""
    restarts, has_ended = Restarts(), False
    while not has_ended:
        with ExitStack() as closing:
            try:
                has_ended = (OfflineLaunch if config.offline else OnlineLaunch)(config, plan, restarts, closing).run()
            except (RunError, UserError) as error:
                error.args = tuple(config.in_own_words(part) if isinstance(part, str) else part for part in error.args)
                raise
