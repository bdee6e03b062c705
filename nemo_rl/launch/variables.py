"""A recipe's variables, for launchers whose nodes do not get those of the shell that submits."""

import json
import logging
import os
import re

from nemo_rl.config import Config
from nemo_rl.config.secrets import is_secret
from nemo_rl.errors import UserError
from nemo_rl.launch.site import Site

logger = logging.getLogger(__name__)


def require_variables(config: Config, site: Site, has_secrets: bool) -> None:
    """The recipe was read with this shell's variables, and the nodes read it with their own."""
    used = set(re.findall(r"\$\{oc\.env:(\w+)", json.dumps(config.settings()))) & os.environ.keys()
    for name in sorted(used - site.env.keys()):
        cause = f"The recipe reads {name}, and the nodes do not get this shell's variables."
        remedy = f"Set it under `env` in the site profile, or in a secret that {site.launcher}.secrets names."
        if not (has_secrets or site.setup_command):
            raise UserError(f"{cause}\n  {remedy}")
        if not is_secret(name, os.environ[name]):
            logger.warning("%s %s", cause, remedy)
