"""One W&B run for all the launches of a training run."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import psutil

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.logger import WandbConfig
from nemo_rl.tracking import relay
from nemo_rl.tracking.identity import Identity
from nemo_rl.tracking.metrics import Metrics

logger = logging.getLogger(__name__)


def log_in(config: WandbConfig) -> None:
    """Checks what needs no network. W&B's helper process starts here, or it would be ended along with Ray's."""
    import wandb

    try:
        wandb.Settings(project=config.project, entity=config.entity)
        settings = wandb.setup().settings
        was_silent, settings.silent = settings.silent, True  # or it waits for the server, to greet the user by name
        is_ready = settings.mode in ("offline", "disabled") or wandb.login(prompt=False, verify=False)
        settings.silent = was_silent
    except (wandb.errors.UsageError, wandb.errors.AuthenticationError, ValueError) as error:
        raise refuse("logger.wandb_enabled", f"W&B refuses its settings: {error}", "Correct them.") from None
    except Exception as error:  # not the user's mistake, so it is an outage like any other
        logger.warning("W&B did not start (%s). Training goes on, and it is tried again.", error)
        return
    if not is_ready:
        remedy = "Set WANDB_API_KEY, or WANDB_MODE=offline, or turn it off."
        raise refuse("logger.wandb_enabled", "W&B has no API key.", remedy)


class WeightsAndBiases:
    name = "W&B"

    def __init__(
        self, config: WandbConfig, launch: Path, settings: dict[str, Any], identity: Identity, resumed_after: int
    ) -> None:
        self._config, self._settings = config, settings
        self._launch, self._identity = launch, identity
        self._resumed_after = resumed_after
        self._is_first_try = True

    def open(self) -> None:
        import wandb

        if not self._is_first_try:
            _disconnect()
        self._is_first_try = False
        self._run = wandb.init(
            self._config.entity,
            self._config.project,
            self._launch,
            id=self._identity.wandb_id,
            name=self._config.name,
            config=self._settings,
            allow_val_change=True,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(
                console="off",  # or each line that the run prints would pass through W&B's helper
                x_disable_meta=True,  # it holds the command line, where a shell may have put a secret
                finish_timeout=relay.CLOSE_SECONDS / 2,
                finish_timeout_raises=True,
            ),
        )
        self._next = self._identity.wandb_next_step if self._run.offline else self._run.step
        if 0 < self._resumed_after < self._next - 1:
            steps = self._resumed_after + 1, self._next - 1
            logger.info("W&B cannot take a step back, so it keeps the values that it has of steps %d to %d.", *steps)
        self._resumed_after = 0

    def write(self, step: int, metrics: Metrics) -> None:
        if step >= self._next:
            self._run.log(metrics, step=step, commit=True)
            self._next = self._identity.wandb_next_step = step + 1
            self._identity.save(self._launch.parent)
        elif step == self._next - 1:  # the last step's second line: W&B's history takes nothing more for that step
            self._run.summary.update(metrics)

    def close(self, run_failed: bool) -> None:
        self._run.finish(exit_code=int(run_failed))

    def abandon(self) -> None:
        """Kills W&B's helper process, for which it would wait without a limit at exit."""
        for helper in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if helper.name() == "wandb-core":
                    helper.kill()
        _disconnect()


def _disconnect() -> None:
    """Ends W&B's session, so that its next call starts a new helper and nothing is left to do at exit."""
    import wandb

    with contextlib.suppress(Exception, SystemExit):  # it raises either when the helper is dead
        wandb.teardown()
