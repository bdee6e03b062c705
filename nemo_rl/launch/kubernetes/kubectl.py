"""Talking to the cluster, with the user's own kubectl and its credentials."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from typing import Any

from nemo_rl.errors import RunError, UserError

_ANSWER_SECONDS = 180


@dataclass(frozen=True)
class Kubectl:
    """An empty context or namespace is kubectl's default."""

    context: str = ""
    namespace: str = ""

    def command(self, *words: str) -> list[str]:
        place = {"context": self.context, "namespace": self.namespace}
        return ["kubectl", *(f"--{name}={value}" for name, value in place.items() if value), *words]

    def run(self, *words: str, text: str = "") -> str:
        try:
            result = subprocess.run(
                self.command(*words), input=text.encode(), capture_output=True, timeout=_ANSWER_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise RunError(f"Kubernetes cannot be asked: {error}") from None
        if result.returncode:
            lines = result.stderr.decode(errors="replace").strip().splitlines()
            said = "\n  ".join(line for line in lines if "Unhandled Error" not in line)  # its retries' log
            raise RunError(f"kubectl {words[0]} failed: {said}")
        return result.stdout.decode(errors="replace")

    def list_of(self, kind: str, *selectors: str) -> list[dict[str, Any]]:
        """Oldest first."""
        items = json.loads(self.run("get", kind, *selectors, "--output=json"))["items"]
        return sorted(items, key=lambda item: item["metadata"]["creationTimestamp"])

    def create(self, *objects: dict[str, Any]) -> str:
        """Not `apply`, which would copy the Secret into an annotation. Returns the new objects' namespaces and ids."""
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        shown = "--output=jsonpath={.metadata.namespace} {.metadata.uid} "
        return self.run("create", "--validate=strict", "--filename=-", shown, text=listing)


def pinned(context: str, namespace: str) -> Kubectl:
    """With the context named, so that a job is still found after `kubectl config use-context`."""
    if not shutil.which("kubectl"):
        raise UserError("There is no kubectl on this machine.\n  Install it: https://kubernetes.io/docs/tasks/tools/")
    config = json.loads(Kubectl().run("config", "view", "--output=json"))
    known = [entry["name"] for entry in config.get("contexts") or ()]
    chosen = context or config.get("current-context", "")
    is_in_a_pod = not chosen and "KUBERNETES_SERVICE_HOST" in os.environ  # kubectl then uses its service account
    if chosen not in known and not is_in_a_pod:
        cause = f"kubectl has no context {chosen}." if chosen else "kubectl has no current context."
        choice = f"Set kubernetes.context in the site profile to one of: {', '.join(known)}."
        raise UserError(f"{cause}\n  {choice if known else 'Log in to your cluster, or set KUBECONFIG.'}")
    return Kubectl(chosen, namespace)
