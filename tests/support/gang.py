"""`nemo-rl node` processes, each with its output in a file."""

import contextlib
import secrets
import subprocess
import sys

import psutil

from tests.support.processes import wait_until
from tests.support.recipes import HUNG_AFTER_S, environment
from tests.support.slurm import free_ports


class Gang:
    def __init__(self, folder, host="127.0.0.1", prefixes=([], [], [])):
        self.folder, self.prefixes, self.token = folder, prefixes, secrets.token_hex(16)
        self.address, self.started = (host, *free_ports(1)), []
        self.mark = secrets.token_hex(4)

    def start(self, rank, *arguments, nodes=2, env=None):
        options = [f"--rank={rank}", f"--nodes={nodes}", "--head={}:{}".format(*self.address), f"--name=n{rank}"]
        return self.run([*self.prefixes[rank], sys.executable, "-m", "nemo_rl.cli", "node", *options, *arguments], env)

    def run(self, command, env=None):
        env = environment() | {"RAY_AUTH_TOKEN": self.token, "GANG": self.mark} | (env or {})
        log = self.folder / f"output-{len(self.started)}"
        with log.open("w") as file:
            process = psutil.Popen(
                command, env=env, cwd=self.folder, stdout=file, stderr=subprocess.STDOUT, start_new_session=True
            )
        process.output = log.read_text
        self.started.append(process)
        return process

    def until(self, condition, *living):
        def is_met():
            assert all(node.poll() is None for node in living), [node.output() for node in living]
            return condition()

        return wait_until(is_met)

    def statuses(self, *nodes):
        statuses = [node.wait(HUNG_AFTER_S) for node in nodes]
        print(*(node.output() for node in nodes), sep="\n----\n")
        return statuses

    def processes(self):
        """Whatever the nodes started, orphans included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                found += [process] * (process.environ().get("GANG") == self.mark)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
