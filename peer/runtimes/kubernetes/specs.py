"""What we ask a cluster for. A pod meets the restricted Pod Security Standard.

In a user namespace it meets the baseline standard, and the job is its image's own user on a writable root.
"""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from ipaddress import IPv4Network

from meshpeer.gpu.backend import Gpu
from meshpeer.peer.config.settings import KubernetesSettings
from meshpeer.peer.runtimes.admission import NOBODY, TOOLKIT_SWITCHES
from meshpeer.peer.runtimes.kubernetes import pod_rpc
from meshpeer.peer.runtimes.kubernetes.nodes import CPU, DISK, RAM, Amounts, GpuNode, Json, amounts
from meshpeer.protocol.images import HUB, Image

OWNER, GPUS = "meshpeer/provider", "meshpeer/gpus"
INIT, JOB, FILES = "init", "job", "files"
NO_IMAGE = "meshpeer.invalid/not-chosen"  # cannot be pulled, so nothing runs until the real image is set
# The pod agent stops a job at its lease's disk. An eviction deletes the job's files, so the kubelet's limit
# is only for a job that escapes the pod agent. It is higher by what a fast disk takes while the pod agent
# measures.
DISK_MARGIN_BYTES = 32 * 2**30
FILES_SHARE = 0.1  # of the lease's CPU and RAM, requested for the file server; the job may use it too
FILES_RAM_BYTES = 2**30  # enough for the longest manifest
_PACKAGE = "meshpeer.peer.runtimes.kubernetes"


def pod_name(lease: str) -> str:
    return f"meshpeer-{lease}"


def _credentials_name(name_of_pod: str) -> str:
    return f"{name_of_pod}-tls"


def _resources(share: Amounts, count: int, gpu_resource: str) -> dict[str, Json]:
    """Build each container's resources. The job's and the file server's requests add up to the share."""
    millicpus = max(int(1000 * share[CPU] * count), 1)
    ram_bytes = int(share[RAM] * count)
    disk_bytes = int(share[DISK] * count)
    files_millicpus = int(FILES_SHARE * millicpus)
    files_ram_bytes = int(FILES_SHARE * ram_bytes)
    whole = {gpu_resource: str(count), CPU: f"{millicpus}m", RAM: str(ram_bytes), DISK: str(disk_bytes)}
    limits = whole | {DISK: str(disk_bytes + DISK_MARGIN_BYTES)}
    rest = {CPU: f"{millicpus - files_millicpus}m", RAM: str(ram_bytes - files_ram_bytes)}
    return {
        INIT: {"limits": limits, "requests": whole},
        JOB: {"limits": limits, "requests": whole | rest},
        FILES: {
            "limits": {CPU: whole[CPU], RAM: str(max(FILES_RAM_BYTES, files_ram_bytes))},
            "requests": {CPU: f"{files_millicpus}m", RAM: str(files_ram_bytes)},
        },
    }


def lease_disk_bytes(resources: Json) -> int:
    """Return how much the job may store. The other half of its request is for files being received."""
    return int(amounts(resources["requests"])[DISK]) // 2


def _containers(image: str, resources: Mapping[str, Json]) -> tuple[Json, Json, Json]:
    """Build the init container, the file server's container and the job's. `image` is meshpeer's own."""
    env = {"HOME": "/tmp", "USER": "mesh", **TOOLKIT_SWITCHES}
    common = {
        "env": [{"name": key, "value": value} for key, value in env.items()],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    mesh = {"name": "mesh", "mountPath": pod_rpc.ROOT}
    tls = {"name": "tls", "mountPath": pod_rpc.CREDENTIALS, "readOnly": True}
    init_container = common | {
        "name": INIT,
        "image": image,
        "command": ["python", "-m", f"{_PACKAGE}.init_container"],
        "resources": resources[INIT],
        "volumeMounts": [
            mesh,
            tls,
            {"name": "python", "mountPath": pod_rpc.PYTHON_BUNDLE},
            {"name": "scratch", "mountPath": "/tmp"},
        ],
    }
    files = common | {
        "name": FILES,
        "image": image,
        "command": ["python", "-m", f"{_PACKAGE}.file_server"],
        "resources": resources[FILES],
        "volumeMounts": [mesh, tls],
    }
    pod_agent = [*pod_rpc.PYTHON, "-I", "-S", "-X", "utf8", "-m", f"{_PACKAGE}.pod_agent"]
    job = common | {
        "name": JOB,
        "image": NO_IMAGE,
        "imagePullPolicy": "Always",  # or one buyer could run another's private image from the node's cache
        "command": [*pod_agent, str(lease_disk_bytes(resources[JOB]))],
        "workingDir": pod_rpc.ROOT,
        "resources": resources[JOB],
        "volumeMounts": [
            mesh,
            tls,
            {"name": "python", "mountPath": pod_rpc.PYTHON_BUNDLE, "readOnly": True},
            {"name": "tmp", "mountPath": "/tmp"},
            {"name": "tmp", "mountPath": "/var/tmp"},
            {"name": "shm", "mountPath": "/dev/shm"},
        ],
    }
    return init_container, files, job


def _in_user_namespace(spec: Json) -> None:
    """Change a restricted pod's spec. A `USER` of root is then an unprivileged user of the node."""
    spec["hostUsers"] = False
    spec["securityContext"] = {"seccompProfile": spec["securityContext"]["seccompProfile"]}
    (init_container,) = spec["initContainers"]
    files, job = spec["containers"]
    reads_all_files = {"runAsUser": 0, "capabilities": {"drop": ["ALL"], "add": ["DAC_OVERRIDE"]}}
    for ours in (init_container, files):
        ours["securityContext"] = ours["securityContext"] | reads_all_files
    # With sudo, a job could make files that the pod agent, which is the same user, could not measure or keep.
    job["securityContext"] = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["NET_RAW", "MKNOD"]},
    }
    job["env"] = [each for each in job["env"] if each["name"] in TOOLKIT_SWITCHES]
    job["command"].append(pod_rpc.WRITABLE_ROOT)


def pod(
    settings: KubernetesSettings,
    owner: str,
    lease: str,
    gpus: Sequence[Gpu],
    like: GpuNode,
    share: Amounts,
) -> Json:
    """Build a lease's pod, for any node that has the same GPUs as `like`.

    The job's image is set later. Its command, variables and secrets never reach the API server.
    """
    count = len(gpus)
    name = pod_name(lease)
    init_container, files, job = _containers(settings.image, _resources(share, count, like.maker.resource))
    shm = {"medium": "Memory", "sizeLimit": str(int(share[RAM] * count / 2))}
    built: Json = {
        "metadata": {
            "name": name,
            "labels": {OWNER: owner},
            "annotations": {
                GPUS: ",".join(gpu.handle for gpu in gpus),
                "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
            },
        },
        "spec": {
            "initContainers": [init_container],
            "containers": [files, job],  # started in order, and the job's image may be slow to pull
            "volumes": [
                *({"name": each, "emptyDir": {}} for each in ("python", "scratch", "mesh", "tmp")),
                {"name": "shm", "emptyDir": shm},
                {"name": "tls", "secret": {"secretName": _credentials_name(name)}},
            ],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "dnsPolicy": "None",  # the cluster's resolver is out of reach
            "dnsConfig": {"nameservers": list(settings.dns[:3]) or ["127.0.0.1"]},
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": NOBODY,
                "runAsGroup": NOBODY,
                "supplementalGroups": list(settings.groups),
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "nodeSelector": settings.node_selector | like.selector,
            "tolerations": [{"key": key, "operator": "Exists"} for key in settings.tolerate],
            "runtimeClassName": settings.runtime_class,
            "priorityClassName": settings.priority_class,
            "imagePullSecrets": [{"name": name}],
        },
    }
    if settings.bandwidth:
        for direction in ("ingress", "egress"):
            built["metadata"]["annotations"][f"kubernetes.io/{direction}-bandwidth"] = str(
                8 * settings.bandwidth
            )
    if settings.user_namespace:
        _in_user_namespace(built["spec"])
    return built


def _secret(owning: Json, name: str, kind: str, data: Mapping[str, str]) -> Json:
    """Build a secret that is deleted with the owning pod. The pod's spec already names it."""
    owner = {"apiVersion": "v1", "kind": "Pod"} | {key: owning["metadata"][key] for key in ("name", "uid")}
    return {"metadata": {"name": name, "ownerReferences": [owner]}, "type": kind, "stringData": dict(data)}


def tls_secret(owning: Json, files: Mapping[str, str]) -> Json:
    return _secret(owning, _credentials_name(owning["metadata"]["name"]), "Opaque", files)


def login(owning: Json, image: Image, credentials: str) -> Json:
    registry = "https://index.docker.io/v1/" if image.registry == HUB else image.registry
    auths = {registry: {"auth": base64.b64encode(credentials.encode()).decode()}}
    data = {".dockerconfigjson": json.dumps({"auths": auths})}
    return _secret(owning, owning["metadata"]["name"], "kubernetes.io/dockerconfigjson", data)


def policy(owner: str, forbidden: Iterable[IPv4Network], *, internet: bool) -> Json:
    provider = {
        "namespaceSelector": {},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "meshpeer"}},
    }
    ports = [{"port": port} for port in (pod_rpc.FILES_PORT, pod_rpc.INIT_PORT, pod_rpc.POD_AGENT_PORT)]
    outside = {"ipBlock": {"cidr": "0.0.0.0/0", "except": list(map(str, forbidden))}}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": f"meshpeer-{owner}"},
        "spec": {
            "podSelector": {"matchLabels": {OWNER: owner}},
            "policyTypes": ["Ingress", "Egress"],
            "ingress": [{"from": [provider], "ports": ports}],
            "egress": [{"to": [outside]}] if internet else [],
        },
    }
