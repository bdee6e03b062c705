import logging
import os
import subprocess
import sys
from typing import Annotated

import typer

from nemo_rl.cli.options import ConfigOption, Overrides, planned_recipe
from nemo_rl.cli.submit import SiteOption
from nemo_rl.errors import RunError

logger = logging.getLogger(__name__)

# In a new process, since the Hub's clients read the switch as they are imported.
_OFFLINE = """
import sys
from nemo_rl.cli.options import planned_recipe
from nemo_rl.launch.prepare import fetch_inputs
with planned_recipe(sys.argv[1], sys.argv[2:]) as (config, plan):
    fetch_inputs(config, plan.model, checksums=False)
"""


def prepare(
    config: ConfigOption,
    overrides: Overrides = None,
    site: SiteOption = None,
    checksums: Annotated[bool, typer.Option(help="Read the downloaded weights through, for their SHA-256.")] = True,
    on_node: Annotated[bool, typer.Option("--on-node", hidden=True)] = False,
) -> None:
    """Fetch and verify the environment, weights, tokenizer and data, for nodes that have no internet."""
    from nemo_rl.launch.launcher import launcher_for
    from nemo_rl.launch.site import Site, load_site
    from nemo_rl.launch.training import prepare_on_cluster

    profile = Site() if on_node else load_site(site)  # a node may share the home folder, and must not submit again
    if not (launcher := launcher_for(profile)).prepares_here:
        planned = planned_recipe(
            config, overrides or (), use_published_sizes=True, gpu=launcher.gpu, saves_here=launcher.shares_files
        )
        with planned as (settings, _):
            prepare_on_cluster(config, overrides or (), settings, profile, checksums)
        return
    # The job's caches, such as HF_HOME, but not its being offline.
    os.environ.update({name: value for name, value in profile.env.items() if not name.endswith("_OFFLINE")})
    with planned_recipe(config, overrides or ()) as (settings, plan):
        from nemo_rl.launch.prepare import check_environment, fetch_inputs

        check_environment(settings, profile)
        fetch_inputs(settings, plan.model, checksums)
    command = [sys.executable, "-P", "-c", _OFFLINE, config, *(overrides or ())]
    again = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    if again.returncode:
        cause = again.stderr.rpartition("Error: ")[2].rstrip()
        raise RunError(f"Everything was fetched, but it does not load without the network:\n{cause}")
    logger.info("All of it loads with HF_HUB_OFFLINE=1. Set that under `env` in the site profile if nodes are offline.")
