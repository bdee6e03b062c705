"""What a Job and its pods are doing, and why."""

import contextlib
from collections.abc import Sequence

from nemo_rl.errors import RunError, first_of
from nemo_rl.launch.exits import STOPPED
from nemo_rl.launch.kubernetes.kubectl import Kubectl
from nemo_rl.launch.kubernetes.manifests import QUEUE, RANK, KubernetesObject
from nemo_rl.launch.kubernetes.pod import FAILURE, KILLED, REPORT
from nemo_rl.launch.launcher import JobState

_CUT_AT = 2000  # about the most that the kubelet keeps of a failed container's log


def conditions_of(item: KubernetesObject, status: str = "True") -> dict[str, KubernetesObject]:
    return {found["type"]: found for found in item["status"].get("conditions", ()) if found["status"] == status}


def is_active(job: KubernetesObject) -> bool:
    return not conditions_of(job).keys() & {"Complete", "Failed"}


def rank_of(pod: KubernetesObject) -> int:
    return int(pod["metadata"]["annotations"][RANK])


def container_state(pod: KubernetesObject, name: str) -> KubernetesObject:
    """`name` is waiting, running or terminated. The result is empty if the container is in another state."""
    own = (status for status in pod["status"].get("containerStatuses", ()) if status["name"] == "node")
    return next((status["state"].get(name, {}) for status in own), {})


def pods_of(kubectl: Kubectl, uid: str) -> list[KubernetesObject]:
    return kubectl.list_of("pods", f"--selector=batch.kubernetes.io/controller-uid={uid}")


def state_of(kubectl: Kubectl, job: KubernetesObject) -> JobState:
    conditions, pods = conditions_of(job), pods_of(kubectl, job["metadata"]["uid"])
    if "Complete" in conditions:
        return JobState("done", "COMPLETED")
    if "Failed" in conditions:
        return JobState("failed", f"FAILED ({_why_failed(conditions['Failed'], pods)})")
    live = {rank_of(pod): pod for pod in pods if pod["status"]["phase"] in ("Pending", "Running")}
    running = {rank: pod for rank, pod in sorted(live.items()) if pod["status"]["phase"] == "Running"}
    is_ending = conditions.keys() & {"FailureTarget", "SuccessCriteriaMet"} or job["status"].get("succeeded")
    if is_ending or "deletionTimestamp" in job["metadata"]:
        return JobState("running", "ENDING")
    if leaving := [rank for rank, pod in running.items() if "deletionTimestamp" in pod["metadata"]]:
        return JobState("running", f"SAVING (rank {first_of(leaving, 4)} was told to leave)")
    if job["spec"].get("suspend"):
        queue = job["metadata"]["labels"].get(QUEUE)
        return JobState("pending", f"PENDING (in the queue {queue})" if queue else "PENDING (suspended)")
    nodes = job["spec"]["completions"]
    if len(running) == nodes:
        hosts = list(dict.fromkeys(pod["spec"]["nodeName"] for pod in running.values()))
        return JobState("running", f"RUNNING on {first_of(hosts, 4).replace(';', ',')}")
    rank = min(set(range(nodes)) - running.keys())
    why = (
        _why_pending(kubectl, live[rank]) if rank in live else _last_warning(kubectl, job) or "its pod is not made yet"
    )
    return JobState("pending", f"PENDING ({len(running)} of {nodes} pods run; rank {rank}: {why.rstrip('.')})")


def _why_pending(kubectl: Kubectl, pod: KubernetesObject) -> str:
    known = conditions_of(pod, "False").get("PodScheduled") or container_state(pod, "waiting")
    message = known.get("message", "").partition(" preemption:")[0] or _last_warning(kubectl, pod)
    return ": ".join(filter(None, [known.get("reason"), message])) or "starting"


def _last_warning(kubectl: Kubectl, item: KubernetesObject) -> str:
    """Only an event tells of a quota, a refused pod or a volume that does not mount."""
    with contextlib.suppress(RunError):  # not everyone may read events
        selector = f"--field-selector=type=Warning,involvedObject.uid={item['metadata']['uid']}"
        for event in reversed(kubectl.list_of("events", selector)):
            return " ".join(event["message"].split())
    return ""


def _why_failed(condition: KubernetesObject, pods: Sequence[KubernetesObject]) -> str:
    ends = [(pod, end) for pod in pods if (end := container_state(pod, "terminated")).get("exitCode", 0)]
    ends = [
        (pod, end) for pod, end in ends if end["exitCode"] != STOPPED and "deletionTimestamp" not in pod["metadata"]
    ]
    if not ends or condition["reason"] not in ("PodFailurePolicy", "BackoffLimitExceeded"):
        return str(condition.get("message") or condition["reason"])
    pod, end = max(reversed(ends), key=lambda found: (found[1]["exitCode"] != KILLED, not rank_of(found[0])))
    place = f"rank {rank_of(pod)} on {pod['spec']['nodeName']}"
    if end["exitCode"] == KILLED:
        how = "ran out of memory" if end.get("reason") == "OOMKilled" else "was killed"
        return f"{place} {how}, and --requeues is used up"
    message = end.get("message", "")
    lines = FAILURE.findall(message) or REPORT.sub("", message).strip().splitlines()[len(message.encode()) > _CUT_AT :]
    return f"{place} ended with status {end['exitCode']}" + "".join(f": {line.strip()[:300]}" for line in lines[-1:])
