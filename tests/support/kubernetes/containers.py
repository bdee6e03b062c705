"""A pod's container: its own processes, host name, address and files.

Its image is this machine's programs and Python environment. It sees no checkout, no home and no /tmp of this machine,
and its network leads only to the other pods.
"""

import base64
import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

PROGRAMS = Path("/opt/nemo-rl-kubernetes/bin")
IMAGE = "nemo-rl:test"


class Missing(Exception):
    """An object that the pod names does not exist yet."""


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def expanded(text, variables):
    """Kubernetes' rule: $$ is $, $(NAME) is a known variable's value, and all else stays."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text)


def _image():
    """The image's folders, as options of bubblewrap, and its variables."""
    tools = [Path(uv).resolve()] if (uv := shutil.which("uv")) else []
    options = [word for name in ("/usr", "/etc", "/sys", *tools) for word in ("--ro-bind", name, name)]
    for name in filter(os.path.exists, ("/bin", "/sbin", "/lib", "/lib64")):
        options += ["--symlink", Path(name).resolve(), name] if Path(name).is_symlink() else ["--ro-bind", name, name]
    for name in {sys.prefix, sys.base_prefix, str(Path(sys._base_executable).parents[1])} - {"/usr"}:
        options += ["--bind", name, name]  # Python keeps its compiled modules there
    options += ["--proc", "/proc", "--dev", "/dev", "--dir", "/tmp", "--dir", "/root"]
    path = ":".join(map(str, [Path(sys.prefix) / "bin", *(tool.parent for tool in tools), "/usr/bin", "/bin"]))
    return options, {"PATH": path, "HOME": "/root", "UV_PROJECT_ENVIRONMENT": sys.prefix, "UV_NO_SYNC": "1"}


class Container:
    def __init__(self, pod, folder, read):
        """`read(kind, name)` gives an object, or raises Missing."""
        (self._spec,) = pod["spec"]["containers"]
        self._pod, self._folder, self._read = pod, folder, read
        self.log, self.hosts = folder / "log", folder / "hosts"
        self._variables, self._mounts = self._environment(), list(self._mounted())

    def _data(self, kind, name):
        found = self._read(kind, name)
        texts = found.get("data", {}) if kind == "configmaps" else {}
        encoded = found.get("binaryData" if kind == "configmaps" else "data", {})
        return {k: v.encode() for k, v in texts.items()} | {k: base64.b64decode(v) for k, v in encoded.items()}

    def _environment(self):
        variables = {}
        for source in self._spec.get("envFrom", []):
            variables |= {k: v.decode() for k, v in self._data("secrets", source["secretRef"]["name"]).items()}
        for entry in self._spec.get("env", []):
            source = entry.get("valueFrom", {})
            if secret := source.get("secretKeyRef"):
                value = self._data("secrets", secret["name"])[secret["key"]].decode()
            elif source:
                value = self._pod
                for name in re.findall(r"(?<=')[^']+(?=')|\w+", source["fieldRef"]["fieldPath"]):
                    value = value[name]
            else:
                value = expanded(entry.get("value", ""), variables)
            variables[entry["name"]] = value
        return variables

    def _volume(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            name = self._read("persistentvolumeclaims", claim["claimName"])["spec"]["volumeName"]
            return Path(self._read("persistentvolumes", name)["spec"]["hostPath"]["path"])
        if "hostPath" in volume:
            return Path(volume["hostPath"]["path"])
        folder = self._folder / volume["name"]
        folder.mkdir(parents=True, exist_ok=True)
        if "emptyDir" not in volume:
            for source in volume["projected"]["sources"]:
                for key, data in self._data("configmaps", source["configMap"]["name"]).items():
                    (folder / key).write_bytes(data)
        return folder

    def _mounted(self):
        volumes = {volume["name"]: volume for volume in self._pod["spec"]["volumes"]}
        for mount in sorted(self._spec["volumeMounts"], key=lambda mount: len(Path(mount["mountPath"]).parts)):
            volume = volumes[mount["name"]]
            option = "--ro-bind" if mount.get("readOnly") or "projected" in volume else "--bind"
            yield [option, self._volume(volume) / mount.get("subPath", ""), mount["mountPath"]]

    def start(self, network, address, hosts):
        self.address, hostname = address, self._pod["spec"].get("hostname", self._pod["metadata"]["name"])
        self.own_hosts = f"127.0.0.1 localhost\n{address} {hostname}\n"
        self.hosts.write_text(self.own_hosts + hosts)
        (self._folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        options, variables = _image()
        for name in ("hosts", "nsswitch.conf"):
            options += ["--ro-bind", self._folder / name, f"/etc/{name}"]
        options = ["--unshare-pid", "--as-pid-1", "--unshare-ipc", "--unshare-uts", "--hostname", hostname, *options]
        options += [word for mount in self._mounts for word in mount]
        options += ["--die-with-parent", "--chdir", self._spec.get("workingDir", "/")]
        words = [expanded(word, self._variables) for word in self._spec["command"] + self._spec.get("args", [])]
        with self.log.open("wb") as log:
            self.process = psutil.Popen(
                [shutil.which("nsenter"), f"--net=/run/netns/{network}", PROGRAMS / "bwrap", *options, "--", *words],
                env=variables | {"HOSTNAME": hostname} | self._variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def signal(self, number):
        """To the container's first process, as the kubelet sends it. Returns whether there was one."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for first in self.process.children():
                first.send_signal(number)
                return True
        return False

    def termination_message(self):
        wants_log = self.process.returncode and self._spec["terminationMessagePolicy"] == "FallbackToLogsOnError"
        lines = self.log.read_bytes().splitlines(keepends=True)[-80:] if wants_log else []
        return b"".join(lines)[-2048:].decode(errors="replace")
