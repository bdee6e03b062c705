import logging
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from nemo_rl.cli.options import ConfigOption, MultirunOption, Overrides, planned_recipe

logger = logging.getLogger(__name__)

SiteOption = Annotated[Path | None, typer.Option(help="A site profile. Default: ~/.config/nemo-rl/site.yaml.")]


def submit(
    config: ConfigOption,
    overrides: Overrides = None,
    time: Annotated[str | None, typer.Option(help="Time limit: minutes, H:MM:SS or D-H:MM:SS.")] = None,
    account: Annotated[str | None, typer.Option(help="Slurm's account.")] = None,
    partition: Annotated[str | None, typer.Option(help="Slurm's partition.")] = None,
    container: Annotated[str | None, typer.Option(help="An image, for pyxis.")] = None,
    mounts: Annotated[list[str] | None, typer.Option(help="SOURCE:TARGET[,...] for the container.")] = None,
    sbatch: Annotated[list[str] | None, typer.Option(help="One more option, as in --sbatch=--qos=high.")] = None,
    site: SiteOption = None,
    name: Annotated[str | None, typer.Option(help="Jobs of one name run one at a time.")] = None,
    runs: Annotated[int, typer.Option(min=1, max=1000, help="Jobs in a chain; each resumes the last.")] = 1,
    requeues: Annotated[
        int | None, typer.Option(min=0, help="After a node fails. Default: 2, or 0 for a run that never saves.")
    ] = None,
    multirun: MultirunOption = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the cost and what would be sent.")] = False,
) -> None:
    """Check a recipe, snapshot the code and send the run to the site profile's cluster."""
    from nemo_rl.launch.job import describe
    from nemo_rl.launch.launcher import launcher_for
    from nemo_rl.launch.site import load_site
    from nemo_rl.launch.sweep import Point, points_of
    from nemo_rl.launch.training import plan_training

    options = {"time": time, "account": account, "partition": partition, "container": container}
    profile, shell = load_site(site, mounts=mounts, sbatch=sbatch, **options), dict(os.environ)
    launcher = launcher_for(profile)
    points = points_of(config, overrides or ()) if multirun else [Point("", tuple(overrides or ()))]
    trainings = []
    for point in points:  # all are checked before any is sent
        planned = planned_recipe(
            config, point.overrides, use_published_sizes=True, gpu=launcher.gpu, saves_here=launcher.shares_files
        )
        with planned as (settings, plan):
            job_name = name and "-".join(filter(None, [name, point.label]))
            training = plan_training(config, point.overrides, settings, profile, job_name, runs, requeues)
        if not settings.checkpointing.enabled:
            logger.warning("checkpointing.enabled is false: what is trained is lost when the job ends.")
        trainings.append((training, describe(job := training.job, profile)))
        logger.info("%s: %s.", job.name, plan.summary())
        shape = job.runs, job.nodes, job.gpus_per_node, job.minutes
        logger.info("  %d job(s) x %d node(s) x %d GPU(s) x %d min = %s GPU-hours", *shape, _hours(job.gpu_hours))
    logger.info("Total GPU hours: %s", _hours(sum(training.job.gpu_hours for training, _ in trainings)))

    os.environ.clear()  # checking a recipe sets this machine's network switches, which are not the job's
    os.environ.update(shell)
    if not dry_run:
        launcher.require()
    for training, text in trainings:
        if dry_run:
            logger.info("\n%s", text)
        else:
            ids = training.send(profile)
            logger.info("Submitted %s. The snapshot is in %s.", " ".join(ids), training.job.folder)
            logger.info("  Follow it with: nemo-rl status %s", shlex.quote(str(training.log_dir)))


def _hours(hours: float) -> str:
    return f"{hours:.1f}".removesuffix(".0")
