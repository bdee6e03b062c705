"""Checking that a script's container mounts what its recipe reads and writes."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from nemo_rl.config.recipe import Recipe, load_recipe
from nemo_rl.errors import UserError
from nemo_rl.launch.container import Container, Mount, read_mounts
from nemo_rl.launch.job_paths import JobPath, function_files, home_for, paths_of, require_mounted, snapshot_path
from nemo_rl.launch.site import Site
from nemo_rl.suites.scripts import Script

logger = logging.getLogger(__name__)

# A script puts these in its folder in the snapshot, so any relative path stands in for them.
_SCRIPT_FOLDERS = ("logger.log_dir=script-logs", "checkpointing.checkpoint_dir=script-checkpoints")


def checked_site(root: Path, script: Script, snapshot: Path, overrides: Sequence[str], site: Site, how: str) -> Site:
    """Checks the mounts, and returns the site with any variable that the script's paths need from ray.sub."""
    if not site.container:
        return site
    mounts = read_mounts(site.mounts, snapshot)
    container = Container((Mount(snapshot, snapshot), *mounts))  # in ray.sub's order
    require_mounted([snapshot_path(snapshot)], container, root, snapshot, how)
    if not (recipe := _recipe(root, script, overrides)):
        return site
    container = Container((*mounts, Mount(root, snapshot)))  # the checkout stands in, as the snapshot is not made yet
    paths = _paths(recipe, root, site)
    with recipe.locating():
        require_mounted(paths, container, root, snapshot, how)
    return site.model_copy(update={"env": site.env | home_for(paths)})


def recipe_paths(root: Path, script: Script, overrides: Sequence[str], site: Site) -> list[JobPath]:
    return _paths(recipe, root, site) if (recipe := _recipe(root, script, overrides)) else []


def _paths(recipe: Recipe, root: Path, site: Site) -> list[JobPath]:
    return paths_of(recipe.config, os.environ | site.env, root) + function_files(recipe.config, root)


def _recipe(root: Path, script: Script, overrides: Sequence[str]) -> Recipe | None:
    path = root / "examples/configs/recipes" / script.path.resolve().parent.name / f"{script.name}.yaml"
    try:
        return load_recipe(path, [*_SCRIPT_FOLDERS, *overrides])
    except UserError as error:  # the script may give what is missing
        logger.warning("%s: its mounts are not checked, as its recipe does not load alone:\n%s", script.name, error)
        return None
