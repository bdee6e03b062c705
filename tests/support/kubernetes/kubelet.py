"""Plays the kubelets, the cluster's DNS and its network: runs the scheduled pods, and reports on them."""

import contextlib
import itertools
import os
import signal
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.support.kubernetes.containers import IMAGE, Container, Missing, ip

NODES = ("node-1", "node-2")
_CAPACITY = {"cpu": "16", "memory": "64Gi", "pods": "50"}


def _now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Kubelet:
    def __init__(self, api, folder):
        self._api, self._folder, self._switch = api, folder, f"nemo-rl-{os.getpid()}-pods"
        self.containers, self._kill_at, self._reported, self._hosts = {}, {}, {}, ""  # by the pod's name
        self._numbers, self._closing = itertools.count(2), contextlib.ExitStack()

    def run(self, stop):
        with self._closing:
            self._add_network(self._switch)
            ip(f"-n {self._switch} link add switch up type bridge")
            while not stop.wait(0.5):
                self._publish_names()
                pods = self._api.get("/api/v1/pods").raise_for_status().json()["items"]
                for pod in pods:
                    if pod["spec"].get("nodeName"):
                        self._tend(pod)
                for name in self.containers.keys() - {pod["metadata"]["name"] for pod in pods}:
                    self.containers.pop(name).signal(signal.SIGKILL)  # deleted by force

    def _add_network(self, name):
        ip(f"netns add {name}")
        self._closing.callback(ip, f"netns delete {name}")

    def _publish_names(self):
        """The names that DNS gives to the ready endpoints of a headless Service."""
        hosts = ""
        for part in self._api.get("/apis/discovery.k8s.io/v1/endpointslices").raise_for_status().json()["items"]:
            service, namespace = part["metadata"]["labels"]["kubernetes.io/service-name"], part["metadata"]["namespace"]
            for endpoint in part.get("endpoints") or []:
                if endpoint["conditions"]["ready"] and "hostname" in endpoint:
                    endings = ("", f".{namespace}", f".{namespace}.svc", f".{namespace}.svc.cluster.local")
                    names = " ".join(f"{endpoint['hostname']}.{service}{ending}" for ending in endings)
                    hosts += f"{endpoint['addresses'][0]} {names}\n"
        if hosts != self._hosts:
            self._hosts = hosts
            for container in self.containers.values():
                container.hosts.write_text(container.own_hosts + hosts)

    def _tend(self, pod):
        metadata, name = pod["metadata"], pod["metadata"]["name"]
        container, is_deleted = self.containers.get(name), "deletionTimestamp" in metadata
        if pod["status"]["phase"] in ("Succeeded", "Failed"):
            if is_deleted:
                self._api.delete(self._path(pod), params={"gracePeriodSeconds": 0})
        elif not container and is_deleted:
            self._report(pod, "Failed", {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}})
        elif not container:
            self._start(pod)
        elif (status := container.process.poll()) is not None:
            ended = {"exitCode": status, "reason": "Error" if status else "Completed", "finishedAt": _now()}
            ended["message"] = container.termination_message()
            self._report(pod, "Failed" if status else "Succeeded", {"terminated": ended})
        elif is_deleted and name not in self._kill_at:
            if container.signal(signal.SIGTERM):
                self._kill_at[name] = time.monotonic() + metadata["deletionGracePeriodSeconds"]
        elif is_deleted and time.monotonic() > self._kill_at[name]:
            container.signal(signal.SIGKILL)

    def _start(self, pod):
        def read(kind, name):
            scope = "" if kind == "persistentvolumes" else f"/namespaces/{pod['metadata']['namespace']}"
            found = self._api.get(f"/api/v1{scope}/{kind}/{name}")
            if found.status_code == 404:
                raise Missing(f'{kind[:-1]} "{name}" not found')
            return found.raise_for_status().json()

        if (image := pod["spec"]["containers"][0]["image"]) != IMAGE:
            waiting = {"reason": "ImagePullBackOff", "message": f'Back-off pulling image "{image}"'}
            return self._report(pod, "Pending", {"waiting": waiting})
        try:
            container = Container(pod, self._folder / "pods" / pod["metadata"]["name"], read)
        except Missing as missing:
            waiting = {"reason": "CreateContainerConfigError", "message": str(missing)}
            return self._report(pod, "Pending", {"waiting": waiting})
        number = next(self._numbers)
        network, address = f"{self._switch}-{number}", f"10.78.{number // 256}.{number % 256}"
        self._add_network(network)
        ip(f"-n {self._switch} link add pod{number} up master switch type veth peer name eth0 netns {network}")
        for words in (f"address add {address}/16 dev eth0", "link set eth0 up", "link set lo up"):
            ip(f"-n {network} {words}")
        container.start(network, address, self._hosts)
        self._closing.callback(container.process.wait)
        self._closing.callback(container.signal, signal.SIGKILL)
        self.containers[pod["metadata"]["name"]] = container
        self._report(pod, "Running", {"running": {"startedAt": _now()}}, podIP=address, startTime=_now())

    def _path(self, pod):
        return "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])

    def _report(self, pod, phase, state, **more):
        if self._reported.get(pod["metadata"]["name"]) == state:
            return
        self._reported[pod["metadata"]["name"]], spec = state, pod["spec"]["containers"][0]
        container = {"name": spec["name"], "image": spec["image"], "imageID": "", "restartCount": 0}
        container |= {"ready": phase == "Running", "state": dict.fromkeys(("waiting", "running")) | state}
        conditions = [{"type": "Ready", "status": str(phase == "Running")}]
        status = {"phase": phase, "conditions": conditions, "containerStatuses": [container], **more}
        headers = {"Content-Type": "application/strategic-merge-patch+json"}
        answer = self._api.patch(f"{self._path(pod)}/status", json={"status": status}, headers=headers)
        assert answer.is_success or answer.status_code == 404, answer.text


class _Logs(BaseHTTPRequestHandler):
    """What the API server asks for `kubectl logs`: /containerLogs/NAMESPACE/POD/CONTAINER."""

    def do_GET(self):
        url = urlsplit(self.path)
        options, container = parse_qs(url.query), self.server.kubelet.containers.get(url.path.split("/")[3])
        if not container:
            return self.send_error(400, "The container is waiting to start")
        self.send_response(200)
        self.end_headers()
        with container.log.open("rb") as log, contextlib.suppress(OSError):  # the reader may leave
            self.wfile.write(b"".join(log.readlines()[-int(options.get("tailLines", [0])[0]) :]))
            while "follow" in options and container.process.returncode is None and container.process.is_running():
                time.sleep(0.2)
                self.wfile.write(log.read())
            self.wfile.write(log.read() if "follow" in options else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running_kubelet(api, folder):
    kubelet, stop = Kubelet(api, folder), threading.Event()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Logs) as server, ThreadPoolExecutor() as threads:
        server.socket, server.kubelet = tls.wrap_socket(server.socket, server_side=True), kubelet
        status = {
            "capacity": _CAPACITY,
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": server.server_port}},
        }
        for name in NODES:
            metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
            api.post("/api/v1/nodes", json={"metadata": metadata, "status": status}).raise_for_status()
        threads.submit(server.serve_forever)
        work = threads.submit(kubelet.run, stop)
        work.add_done_callback(lambda done: done.result())  # which logs a failure at once
        try:
            yield kubelet
        finally:
            stop.set()
            server.shutdown()
            work.result()
