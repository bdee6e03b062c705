"""etcd, the API server, the controller manager and the scheduler, with their own ports, keys and kubeconfig."""

import contextlib
import json
import os
import secrets
import socket
import ssl
import subprocess
from pathlib import Path

import httpx

from tests.support.kubernetes.containers import IMAGE, PROGRAMS
from tests.support.kubernetes.kubelet import running_kubelet
from tests.support.processes import wait_until
from tests.support.recipes import environment

NAMESPACE, CLAIM, CONTEXT = "research", "nemo-rl", "test-cluster"
_CONTROLLERS = "job,garbagecollector,serviceaccount,namespace,endpointslice,persistentvolume-binder,resourcequota"


class Kubernetes:
    def __init__(self, folder, api):
        self.folder, self.api, self.volume = folder, api, folder / "volume"
        self.variables = {"KUBECONFIG": str(folder / "kubeconfig"), "KUBECACHEDIR": str(folder / "cache")}
        self.env = environment() | self.variables | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}

    def run(self, *command, env=None, check=True, **options):
        """As a user whose kubectl reaches this cluster."""
        command = list(map(str, command))
        result = subprocess.run(command, env=self.env | (env or {}), capture_output=True, text=True, **options)
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def create(self, *objects):
        listing = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.run("kubectl", "create", "--filename=-", input=json.dumps(listing))

    def pods(self, job):
        """Oldest first, within each rank."""
        found = self.api.get(f"/api/v1/namespaces/{NAMESPACE}/pods", params={"labelSelector": f"job-name={job}"})
        pods = found.raise_for_status().json()["items"]
        return sorted(pods, key=lambda pod: (pod["spec"]["hostname"], pod["metadata"]["creationTimestamp"]))

    def job(self, name):
        found = self.api.get(f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs/{name}")
        return None if found.status_code == 404 else found.raise_for_status().json()

    def wait(self, name, seconds=900):
        """Complete or Failed."""

        def end():
            conditions = self.job(name)["status"].get("conditions", [])
            return next((c["type"] for c in conditions if c["type"] in ("Complete", "Failed")), None)

        return wait_until(end, seconds=seconds)

    def evict(self, pod):
        """As `kubectl drain` does."""
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.api.post(f"/api/v1/namespaces/{NAMESPACE}/pods/{name}/eviction", json=eviction).raise_for_status()

    def profile(self, shared=False, **settings):
        """A site profile. Unless it is shared, the pods have the volume at a path that this machine lacks."""
        volumes = [{"claim": CLAIM, "path": str(self.volume) if shared else "/data"}]
        kubernetes = {"context": CONTEXT, "namespace": NAMESPACE, "image": IMAGE, "volumes": volumes}
        snapshots = {"snapshots": str(self.volume / "code_snapshots")} if shared else {}
        return {"time": "60", **snapshots, "kubernetes": kubernetes | ({"shared": True} if shared else {}) | settings}


def _free_ports(count):
    with contextlib.ExitStack() as closing:
        return [closing.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _write_credentials(folder, server, token):
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test-cluster"]
    files = ["-keyout", folder / "key.pem", "-out", folder / "cert.pem"]
    subprocess.run([*request, "-addext", "subjectAltName=IP:127.0.0.1", *files], check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": CONTEXT,
        "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority": f"{folder}/cert.pem"}}],
        "users": [{"name": "tester", "user": {"token": token}}],
        "contexts": [{"name": CONTEXT, "context": {"cluster": "test", "user": "tester", "namespace": NAMESPACE}}],
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))


def _commands(folder, api_port, etcd_port, peer_port):
    etcd, peer = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{peer_port}"
    client = [f"--kubeconfig={folder}/kubeconfig", "--leader-elect=false", "--secure-port=0"]
    return {
        "etcd": [
            f"--data-dir={folder}/etcd",
            *(f"--{name}-client-urls={etcd}" for name in ("listen", "advertise")),
            *(f"--{name}-peer-urls={peer}" for name in ("listen", "initial-advertise")),
            f"--initial-cluster=default={peer}",
            "--unsafe-no-fsync",
        ],
        "kube-apiserver": [
            f"--etcd-servers={etcd}",
            f"--secure-port={api_port}",
            *(f"--{name}=127.0.0.1" for name in ("bind-address", "advertise-address", "external-hostname")),
            "--endpoint-reconciler-type=none",  # which refuses loopback
            f"--tls-cert-file={folder}/cert.pem",
            f"--tls-private-key-file={folder}/key.pem",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={folder}/cert.pem",
            f"--service-account-signing-key-file={folder}/key.pem",
            f"--service-account-issuer=https://127.0.0.1:{api_port}",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--kubelet-preferred-address-types=InternalIP",
            "--disable-admission-plugins=TaintNodesByCondition",  # no controller would lift the taint
        ],
        "kube-controller-manager": [*client, f"--controllers={_CONTROLLERS}"],
        "kube-scheduler": client,
    }


def _storage(volume):
    size = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    held = size | {"capacity": {"storage": "1Ti"}, "hostPath": {"path": str(volume)}}
    wanted = size | {"resources": {"requests": {"storage": "1Ti"}}}
    return [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}},
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": CLAIM}, "spec": held},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": CLAIM}, "spec": wanted},
    ]


@contextlib.contextmanager
def running_cluster(folder: Path):
    """`folder` is empty. The cluster has two nodes, and one claim, whose files are in `volume` there."""
    assert (PROGRAMS / "kubectl").exists() and os.geteuid() == 0, "run .ci/install-kubernetes, and this as root"
    folder.chmod(0o700)
    for name in ("bin", "volume"):
        (folder / name).mkdir()
    (folder / "bin/kubectl").symlink_to(PROGRAMS / "kubectl")
    ports, token, daemons = _free_ports(3), secrets.token_hex(16), {}
    server, commands = f"https://127.0.0.1:{ports[0]}", _commands(folder, *ports)
    _write_credentials(folder, server, token)
    trusted = ssl.create_default_context(cafile=folder / "cert.pem")
    headers = {"Authorization": f"Bearer {token}"}

    def start(name):
        with (folder / f"{name}.log").open("w") as log:
            command = ["setpriv", "--pdeathsig=KILL", PROGRAMS / name, *commands[name]]  # even if pytest is killed
            daemons[name] = subprocess.Popen(command, env={}, stdout=log, stderr=log, start_new_session=True)
        closing.callback(daemons[name].wait)
        closing.callback(daemons[name].kill)

    def answers(path):
        for name, daemon in daemons.items():
            assert daemon.poll() is None, (folder / f"{name}.log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return api.get(path).is_success

    with contextlib.ExitStack() as closing:
        api = httpx.Client(base_url=server, verify=trusted, headers=headers, timeout=120, trust_env=False)
        cluster = Kubernetes(folder, closing.enter_context(api))
        start("etcd")
        start("kube-apiserver")
        wait_until(lambda: answers("/readyz"), seconds=300)
        cluster.create(*_storage(cluster.volume))
        start("kube-controller-manager")
        start("kube-scheduler")
        cluster.kubelet = closing.enter_context(running_kubelet(api, folder))
        wait_until(lambda: answers(f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/default"), seconds=300)
        yield cluster
