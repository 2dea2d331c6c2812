"""What we ask a cluster for. A pod meets the restricted Pod Security Standard."""

import base64
import json
from collections.abc import Iterable, Sequence
from ipaddress import IPv4Network

from meshpeer.gpu.backend import Gpu
from meshpeer.peer.runtimes.admission import NOBODY, TOOLKIT_SWITCHES
from meshpeer.peer.runtimes.kubernetes import talk
from meshpeer.peer.runtimes.kubernetes.nodes import CPU, DISK, RAM, Amounts, GpuNode, Json
from meshpeer.peer.settings import KubernetesSettings
from meshpeer.protocol.images import HUB, Image

OWNER, GPUS = "meshpeer/provider", "meshpeer/gpus"
PRELUDE, JOB = "prelude", "job"
NO_IMAGE = "meshpeer.invalid/not-chosen"  # a kubelet that is late with the real one runs nothing
KIT_BYTES = 256 * 2**20
_PACKAGE = "meshpeer.peer.runtimes.kubernetes"


def pod_name(lease: str) -> str:
    return f"meshpeer-{lease}"


def pod(
    settings: KubernetesSettings,
    owner: str,
    lease: str,
    gpus: Sequence[Gpu],
    like: GpuNode,
    share: Amounts,
    token: str,
) -> Json:
    """The job's image is set later. Its command, variables and secrets never reach the API server."""
    count, name = len(gpus), pod_name(lease)
    limits = {
        like.maker.resource: str(count),
        CPU: f"{max(int(1000 * share[CPU] * count), 1)}m",
        RAM: str(int(share[RAM] * count)),
        DISK: str(int(share[DISK] * count) + KIT_BYTES),
    }
    env = {talk.TOKEN: token, "HOME": "/tmp", "USER": "mesh", **TOOLKIT_SWITCHES}
    common = {
        "env": [{"name": key, "value": value} for key, value in env.items()],
        "resources": {"limits": limits, "requests": limits | {DISK: str(int(share[DISK] * count))}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    mounts = {talk.ROOT: "mesh", "/tmp": "tmp", "/var/tmp": "tmp", "/dev/shm": "shm"}
    prelude = common | {
        "name": PRELUDE,
        "image": settings.image,
        "command": ["python", "-m", f"{_PACKAGE}.prelude"],
        "volumeMounts": [{"name": "kit", "mountPath": talk.KIT}, {"name": "scratch", "mountPath": "/tmp"}],
    }
    job = common | {
        "name": JOB,
        "image": NO_IMAGE,
        "imagePullPolicy": "Always",  # or one buyer could run another's private image from the node's cache
        "command": [*talk.PYTHON, "-I", "-S", "-X", "utf8", "-m", f"{_PACKAGE}.warden"],
        "workingDir": talk.ROOT,
        "volumeMounts": [
            {"name": "kit", "mountPath": talk.KIT, "readOnly": True},
            *({"name": volume, "mountPath": path} for path, volume in mounts.items()),
        ],
    }
    shm = {"medium": "Memory", "sizeLimit": str(int(share[RAM] * count / 2))}
    return {
        "metadata": {
            "name": name,
            "labels": {OWNER: owner},
            "annotations": {
                GPUS: ",".join(gpu.handle for gpu in gpus),
                "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
            },
        },
        "spec": {
            "initContainers": [prelude],
            "containers": [job],
            "volumes": [
                *({"name": each, "emptyDir": {}} for each in ("kit", "scratch", "mesh", "tmp")),
                {"name": "shm", "emptyDir": shm},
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


def login(owning: Json, image: Image, credentials: str) -> Json:
    """The pod names it from the start, and takes it away when it goes."""
    registry = "https://index.docker.io/v1/" if image.registry == HUB else image.registry
    auths = {registry: {"auth": base64.b64encode(credentials.encode()).decode()}}
    name, uid = owning["metadata"]["name"], owning["metadata"]["uid"]
    return {
        "metadata": {
            "name": name,
            "ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid}],
        },
        "type": "kubernetes.io/dockerconfigjson",
        "stringData": {".dockerconfigjson": json.dumps({"auths": auths})},
    }


def policy(owner: str, forbidden: Iterable[IPv4Network], *, internet: bool) -> Json:
    provider = {
        "namespaceSelector": {},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "meshpeer"}},
    }
    ports = [{"port": port} for port in (talk.PRELUDE_PORT, talk.WARDEN_PORT)]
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
