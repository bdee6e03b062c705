"""Whether a script's container has what its recipe reads and writes."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from nemo_rl.config.recipe import load_recipe
from nemo_rl.errors import UserError
from nemo_rl.launch.container import Container, Mount, read_mounts
from nemo_rl.launch.job_paths import JobPath, function_files, home_for, paths_of, require_mounted
from nemo_rl.launch.site import Site
from nemo_rl.suites.scripts import Script

logger = logging.getLogger(__name__)

# A script puts these in its own folder, which is mounted as the snapshot is.
_OWN_FOLDERS = ("logger.log_dir=own-logs", "checkpointing.checkpoint_dir=own-checkpoints")


def checked_site(root: Path, script: Script, code: Path, overrides: Sequence[str], site: Site, how: str) -> Site:
    """The site, with what the script's paths need of ray.sub. `code` will be the snapshot of `root`."""
    if not site.container:
        return site
    mounts, snapshot = read_mounts(site.mounts, code), JobPath("site profile: snapshots", str(code), is_written=True)
    require_mounted([snapshot], Container((Mount(code, code), *mounts)), root, code, how)  # in ray.sub's order
    path = root / "examples/configs/recipes" / script.path.resolve().parent.name / f"{script.name}.yaml"
    try:
        recipe = load_recipe(path, [*_OWN_FOLDERS, *overrides])
    except UserError as error:  # the script may give what is missing
        logger.warning("%s: its mounts are not checked, as its recipe does not load alone:\n%s", script.name, error)
        return site
    # The snapshot is not made yet, so the checkout stands in for it.
    container = Container((*mounts, Mount(root, code)))
    paths = paths_of(recipe.config, os.environ | site.env, root) + function_files(recipe.config, root)
    with recipe.locating():
        require_mounted(paths, container, root, code, how)
    return site.model_copy(update={"env": site.env | home_for(paths)})
