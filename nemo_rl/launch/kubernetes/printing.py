"""Objects as YAML that kubectl reads back unchanged."""

import re
from collections.abc import Sequence

import yaml

from nemo_rl.launch.kubernetes.manifests import KubernetesObject

_PREFACE = """\
# Submitting adds three things: the Job's id, as the owner of the other objects; a new random token, in the Secret;
# and the files, in any ConfigMap.
"""


class _ManifestDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Kubernetes would read y as true, and 1e3 as a number."""
        style = "|" if "\n" in data else '"' if re.fullmatch(r"[yYnN]|[-+.]?\d.*", data) else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_ManifestDumper.add_representer(str, _ManifestDumper.represent_str)


def as_yaml(objects: Sequence[KubernetesObject]) -> str:
    return _PREFACE + yaml.dump_all(objects, Dumper=_ManifestDumper, sort_keys=False, width=1 << 20)
