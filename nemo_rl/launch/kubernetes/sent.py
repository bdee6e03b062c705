"""A Job that was submitted: where it is, and what its pods have printed."""

import json
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from nemo_rl.errors import RunError, UserError
from nemo_rl.files import write_whole
from nemo_rl.launch.kubernetes.kubectl import Kubectl
from nemo_rl.launch.kubernetes.manifests import KubernetesObject
from nemo_rl.launch.kubernetes.pod import REPORT, without_reports
from nemo_rl.launch.kubernetes.states import container_state, pods_of, rank_of, state_of
from nemo_rl.tracking.status import read_state

_RECORD, _FORMAT_VERSION = "kubernetes.json", 1
_LAST_LOG = "cancelled.log"
_FOLLOW_SECONDS, _ATTACH_SECONDS = 3, 20
_REPORT_LINES = 5000  # of a log's end, in which the latest report is looked for


@dataclass(frozen=True)
class SentJob:
    """The stored format of kubernetes.json."""

    context: str
    namespace: str
    name: str
    uid: str
    logs: str
    cancelled: bool = False
    format_version: int = _FORMAT_VERSION

    @classmethod
    def read(cls, folder: Path) -> "SentJob | None":
        return read_state(folder / _RECORD, _FORMAT_VERSION, "submission", lambda values: cls(**values))

    def write(self, folder: Path) -> None:
        write_whole(folder / _RECORD, json.dumps(asdict(self), indent=2).encode())

    @property
    def kubectl(self) -> Kubectl:
        return Kubectl(self.context, self.namespace)

    def find(self) -> KubernetesObject | None:
        """A later submission may have taken the name."""
        jobs = self.kubectl.list_of("jobs", f"--field-selector=metadata.name={self.name}")
        return next((job for job in jobs if job["metadata"]["uid"] == self.uid), None)

    def _heads(self) -> list[str]:
        """The pods of rank 0 that have a log, oldest first."""
        pods = (pod for pod in pods_of(self.kubectl, self.uid) if not rank_of(pod))
        started = (pod for pod in pods if container_state(pod, "running") or container_state(pod, "terminated"))
        return [pod["metadata"]["name"] for pod in started]

    def keep_last_log(self, folder: Path) -> None:
        """A deleted pod takes its log along, so a kubectl stays behind to copy it until the pod has saved."""
        for pod in self._heads()[-1:]:
            with (folder / _LAST_LOG).open("wb") as file:
                command = self.kubectl.command("logs", pod, "--container=node", "--follow")
                quiet = subprocess.DEVNULL
                copier = subprocess.Popen(command, stdin=quiet, stdout=file, stderr=quiet, start_new_session=True)
            until = time.monotonic() + _ATTACH_SECONDS
            while not (folder / _LAST_LOG).stat().st_size and copier.poll() is None and time.monotonic() < until:
                time.sleep(0.1)

    def latest_report(self, folder: Path) -> dict[str, str]:
        """The text of status.json under `status`, and each attempt's first error under its folder's name."""
        tail = "--container=node", f"--tail={_REPORT_LINES}"
        logs = (self.kubectl.run("logs", pod, *tail) for pod in reversed(self._heads()))
        for log in [kept] if (kept := _last_log(folder)) else logs:
            if reports := REPORT.findall(log):
                return dict(json.loads(reports[-1]))
        return {}

    def print_logs(self, folder: Path, follow: bool) -> None:
        if (kept := _last_log(folder)) and not self._heads():
            return print(without_reports(kept), end="")
        shown, told = set[str](), ""
        while True:
            state = state_of(self.kubectl, job) if (job := self.find()) else None
            for pod in self._heads():
                if pod not in shown:
                    shown.add(pod)
                    self._print_log(pod, follow)
            if not (follow and state and state.active):
                break
            if state.stage == "pending" and state.text != told:
                print(told := state.text, file=sys.stderr)
            time.sleep(_FOLLOW_SECONDS)
        if not shown:
            cause = f"Rank 0 has no pod with a log, and the Job is {state.text if state else 'gone'}."
            raise UserError(f"{cause}\n  Whatever the run has printed is on the volume, in {self.logs}.")

    def _print_log(self, pod: str, follow: bool) -> None:
        print(f"==> {pod}", file=sys.stderr)
        command = self.kubectl.command("logs", pod, "--container=node", *["--follow"] * follow)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, errors="replace") as process:
            for line in process.stdout or ():
                print(without_reports(line), end="", flush=True)
        if process.returncode:
            raise RunError(f"The log of {pod} cannot be read.")


def _last_log(folder: Path) -> str:
    return (folder / _LAST_LOG).read_text(errors="replace") if (folder / _LAST_LOG).exists() else ""
