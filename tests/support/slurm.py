"""A real two-node Slurm, from Debian's packages (.ci/install-slurm), with its own ports, keys and folders.

from tests.support.slurm import SLURM, slurm  # noqa: F401
pytestmark = SLURM
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.processes import wait_until
from tests.support.recipes import environment

SLURM = [pytest.mark.slurm, pytest.mark.xdist_group("slurm")]
NODES = ("n1", "n2")
ADDRESSES = ("10.77.0.1", "10.77.0.2")
NEMO_RL = str(Path(sys.executable).with_name("nemo-rl"))
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")
_CONFIG = """\
ClusterName=tests
SlurmctldHost={host}({addresses[0]})
SlurmctldPort={ports[0]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerNode=100
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
MinJobAge=3600
NodeName=n1 NodeHostname={host} NodeAddr={addresses[0]} Port={ports[1]} CPUs=2 RealMemory=1000
NodeName=n2 NodeHostname={host} NodeAddr={addresses[1]} Port={ports[2]} CPUs=2 RealMemory=1000
PartitionName=main Nodes=n1,n2 Default=YES MaxTime=INFINITE State=UP
"""


class Slurm:
    def __init__(self, folder, prefixes):
        self.folder, self.prefixes = folder, prefixes  # a prefix runs a command on that node's network
        inherited = {name: value for name, value in environment().items() if not name.startswith(("SLURM_", "SBATCH_"))}
        self.env = inherited | {"SLURM_CONF": str(folder / "slurm.conf"), "NEMO_RL_PYTHON": sys.executable}

    def run(self, *command, env=None, check=True, **options):
        """As a user on the login node."""
        command = [*self.prefixes[0], *map(str, command)]
        result = subprocess.run(command, env=self.env | (env or {}), capture_output=True, text=True, **options)
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def sbatch(self, *arguments, **options):
        return self.run("sbatch", "--parsable", *arguments, **options).stdout.strip()

    def field(self, job, name):
        """Such as State, exit_code or RestartCnt."""
        return self.run("squeue", "-h", "--states=all", f"--jobs={job}", f"--Format={name}:200").stdout.strip()

    def wait(self, job, seconds=1800):
        """The job's final state and exit status."""
        wait_until(lambda: self.field(job, "State") in ENDED, seconds=seconds)
        status = int(self.field(job, "exit_code"))
        return self.field(job, "State"), status >> 8 or (128 + status if status else 0)

    def processes(self, job=None):
        """Whatever a job started, orphans included: they all inherit its environment."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                held = process.environ()
                is_ours = held.get("SLURM_CONF") == self.env["SLURM_CONF"] and "SLURM_JOB_ID" in held
                is_a_pause = process.cmdline() == ["sleep", "1"]  # ray.sub's, which would be gone before it is asked
                if is_ours and not is_a_pause and job in (None, held["SLURM_JOB_ID"]):
                    found.append(process)
        return found

    def clear(self):
        self.run("scancel", "--state=PENDING", "--partition=main")
        self.run("scancel", "--partition=main")
        wait_until(lambda: not self.run("squeue", "-h").stdout)


def free_ports(count):
    with contextlib.ExitStack() as closing:
        return [closing.enter_context(socket.create_server(("", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def _cluster(addresses, prefixes):
    assert shutil.which("slurmctld") and os.geteuid() == 0, "run .ci/install-slurm, and these tests as root"
    folder, daemons = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp")), []  # short, for the sockets' names
    cluster, host = Slurm(folder, prefixes), socket.gethostname().partition(".")[0]

    def start(prefix, *command):
        with (folder / f"daemon-{len(daemons)}.log").open("w") as log:
            daemons.append(subprocess.Popen([*prefix, *command], env=cluster.env, stdout=log, stderr=log))

    def is_up():
        logs = "".join(path.read_text() for path in folder.glob("daemon-*.log"))
        assert all(daemon.poll() is None for daemon in daemons), logs
        return cluster.run("sinfo", "-h", "--format=%T %D", check=False).stdout.strip() == "idle 2"

    try:
        folder.chmod(0o755)
        for name in ("state", *(f"spool-{node}" for node in NODES)):
            (folder / name).mkdir()
        settings = _CONFIG.format(host=host, folder=folder, addresses=addresses, ports=free_ports(3))
        (folder / "slurm.conf").write_text(settings)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start([], "munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, seconds=60)
        start(prefixes[0], "slurmctld", "-D")
        for node, prefix in zip(NODES, prefixes, strict=True):
            start(prefix, "slurmd", "-D", "-N", node)
        wait_until(is_up, seconds=120)
        try:
            yield cluster
        finally:
            cluster.clear()
    finally:
        for process in cluster.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()
        shutil.rmtree(folder)


def on_loopback():
    return _cluster(["127.0.0.1"] * 2, [[], []])


@contextlib.contextmanager
def separate_networks():
    """Two network namespaces, with one link between them and no route out. Gives the prefixes that enter them."""
    spaces = [f"nemo-rl-{os.getpid()}-{node}" for node in NODES]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    with contextlib.ExitStack() as closing:
        for space in spaces:
            ip(f"netns add {space}")
            closing.callback(ip, f"netns delete {space}")
        ip(f"-n {spaces[0]} link add link0 type veth peer name link1 netns {spaces[1]}")
        for index, space in enumerate(spaces):
            ip(f"-n {space} address add {ADDRESSES[index]}/24 dev link{index}")
            ip(f"-n {space} link set link{index} up")
            ip(f"-n {space} link set lo up")
        yield [["nsenter", f"--net=/run/netns/{space}"] for space in spaces]


@contextlib.contextmanager
def on_separate_networks():
    with separate_networks() as prefixes, _cluster(ADDRESSES, prefixes) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def slurm():
    with on_loopback() as cluster:
        yield cluster
