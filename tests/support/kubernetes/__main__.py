"""Runs the test cluster until Ctrl-C or SIGTERM."""

import argparse
import contextlib
import shlex
import signal
from pathlib import Path

import yaml

from tests.support.kubernetes.cluster import running_cluster

parser = argparse.ArgumentParser(prog="python -m tests.support.kubernetes", description=__doc__)
parser.add_argument("folder", type=Path, help="a new folder, for the cluster's state and its volume")
folder = parser.parse_args().folder.resolve()
if folder.exists():
    parser.error(f"{folder} exists. Remove it, or name a new folder.")
folder.mkdir(parents=True)
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.default_int_handler)

with contextlib.suppress(KeyboardInterrupt), running_cluster(folder) as cluster:
    exports = [f"export {name}={shlex.quote(value)}\n" for name, value in cluster.variables.items()]
    (folder / "env.sh").write_text("".join(exports) + f'export PATH={shlex.quote(str(folder / "bin"))}:"$PATH"\n')
    (folder / "site.yaml").write_text(yaml.safe_dump(cluster.profile(), sort_keys=False))
    (folder / "shared-site.yaml").write_text(yaml.safe_dump(cluster.profile(shared=True), sort_keys=False))
    print(
        "The cluster is ready, and runs until Ctrl-C. In another shell:\n"
        f"  source {folder}/env.sh\n"
        f"Its site profile is {folder}/site.yaml, and its volume's files are in {cluster.volume}.\n"
        f"For a machine that shares the volume, the profile is {folder}/shared-site.yaml.",
        flush=True,
    )
    signal.pause()
