"""A real Kubernetes of one node, in the network namespace that `make test-kubernetes` made.

Its GPUs are a declared extended resource. No network plugin here enforces policies, so `fence` stands in.
"""

import json
import os
import socket
import subprocess
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

import bcrypt
import images
import psutil
import trio
from namespaces import Namespaces
from support import Buyer, chain_node, eventually

from meshpeer.peer.config.settings import KubernetesSettings
from meshpeer.peer.runtimes.kubernetes.runtime import open_kubernetes
from meshpeer.simulations.dev_chain import DevChain

NODE, API, REGISTRY = "10.0.0.1", "10.96.0.1", "198.51.100.7"
IMAGE, PRIVATE_IMAGE, LOGIN = (
    f"{REGISTRY}:5000/tools/busybox:1",
    f"{REGISTRY}:5001/own/tool:1",
    "alice:wonderland",
)
OPEN, PAYOUT = f"{REGISTRY}:5000/tools", "0x" + "12" * 20
OWN_IMAGE, PAUSE, JOBS = "local.test/meshpeer:1", "local.test/pause:1", "meshpeer-jobs"
ENFORCED = "pod-security.kubernetes.io/enforce"
H100 = {
    "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3",
    "nvidia.com/gpu.memory": "81559",
    "nvidia.com/cuda.driver-version.full": "570.86.15",
    "nvidia.com/cuda.runtime-version.full": "12.8",
}
SETTINGS = {
    "default_image": IMAGE,
    "private_registries": [f"{REGISTRY}:5000", f"{REGISTRY}:5001"],
    "cpus_per_gpu": 0.5,
    "ram_per_gpu": "400MB",
    "disk_per_gpu": "200MB",
    "simulated": True,
}
# The kubelet insists on these values, and would set them for the whole machine. It is shown files instead.
KERNEL = {"vm/overcommit_memory": 1, "vm/panic_on_oom": 0, "kernel/panic": 10, "kernel/panic_on_oops": 1}
KERNEL |= {"kernel/keys/root_maxkeys": 1_000_000, "kernel/keys/root_maxbytes": 25_000_000}
CONTAINERD = """version = 3
root = "{folder}/containerd"
[plugins."io.containerd.cri.v1.images"]
pinned_images = {{sandbox = "{pause}"}}
registry = {{config_path = "{folder}/registries"}}
[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{bin_dirs = ["/usr/lib/cni"], conf_dir = "{folder}/cni"}}
"""
FENCE = """table inet fence {{
    chain input {{ type filter hook input priority 0; {rule}; }}
    chain forward {{ type filter hook forward priority 0; {rule}; }}
}}""".format(rule='iifname "veth*" tcp flags == syn tcp dport 32768-60999 reject with tcp reset')


class Cluster(Namespaces):
    PROGRAMS = (
        *Namespaces.PROGRAMS,
        *(
            "etcd",
            "kube-apiserver",
            "kube-controller-manager",
            "kube-scheduler",
            "kubelet",
            "kubectl",
            "helm",
        ),
        *("containerd", "ctr", "/usr/lib/cni/ptp", "docker-registry", "busybox", "openssl"),
    )

    def _build(self):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "use `make test-kubernetes`"
        self.folder.chmod(0o755)
        script = "link set lo up\nlink add eth0 type veth peer eth1\nlink set eth0 up\nlink set eth1 up\n"
        script += "".join(f"addr add {ip}/32 dev eth0\n" for ip in (NODE, API, REGISTRY))
        subprocess.run(["ip", "-batch", "-"], input=script.encode(), check=True)
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        # SkyPilot's server listens in the ephemeral range, where any connection could take its port.
        Path("/proc/sys/net/ipv4/ip_local_reserved_ports").write_text("46580")
        self._enter_machine()
        self._control_plane()
        self._images()
        self._kubelet()
        self.fence(True)
        values = {"image": OWN_IMAGE, "init": ["devnet"]}
        self.kubectl("create", "namespace", "meshpeer")
        self.kubectl("label", "namespace", "meshpeer", f"{ENFORCED}=restricted")
        self.kubectl("apply", "-f", "-", input=self.helm(values, "-s", "templates/rights.yaml"))
        token = self.kubectl("create", "token", "meshpeer", "-n", "meshpeer", "--duration", "4h")
        self.limited = self._kubeconfig("limited", token.strip())
        eventually(lambda: self.get("serviceaccounts"))

    def _write(self, name, content):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def _enter_machine(self):
        """Its own mounts and pids, so that nothing of it outlives the tests."""
        options = "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"
        self.callback((holder := self.spawn("unshare", *options, "sleep", "infinity")).kill)
        (first,) = eventually(psutil.Process(holder.pid).children)
        eventually(lambda: first.name() == "sleep")
        self.inside = "nsenter", "--target", str(first.pid), "--mount", "--pid"
        mounts = [f"mount -t tmpfs none {path}" for path in ("/run", "/var/log", "/var/lib")]
        mounts.append(
            "mkdir /run/proc; mount -t proc proc /run/proc"
        )  # user namespaces need an uncovered one
        for name, value in KERNEL.items():
            mounts.append(f"mount --bind {self._write(f'sys/{name}', str(value))} /proc/sys/{name}")
        self.run("sh", "-ec", "; ".join([*mounts, "mount --make-rshared /"]))

    def run(self, *command):
        return subprocess.run(
            [*self.inside, *map(str, command)], check=True, capture_output=True, text=True
        ).stdout

    def daemon(self, program, **options):
        flags = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
        log = self.enter_context((self.folder / f"{program}.log").open("ab"))
        self.spawn(*self.inside, program, *flags, stdout=log, stderr=log)

    def _kubeconfig(self, name, token):
        cluster = {"server": f"https://{API}", "certificate-authority": f"{self.folder}/api.crt"}
        parts = {"cluster": cluster, "user": {"token": token}, "context": {"cluster": "test", "user": "test"}}
        config = {f"{part}s": [{"name": "test", part: value}] for part, value in parts.items()}
        return self._write(name, {"apiVersion": "v1", "kind": "Config", "current-context": "test"} | config)

    def _control_plane(self):
        folder, token = self.folder, os.urandom(16).hex()
        key, cert = folder / "api.key", folder / "api.crt"
        names = "-subj", "/CN=test", "-addext", f"subjectAltName=IP:{API}"
        self.run(
            "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names, "-keyout", key, "-out", cert
        )
        self.admin = self._kubeconfig("admin", token)
        self.daemon("etcd", data_dir=folder / "etcd", unsafe_no_fsync=True)
        self.daemon(
            "kube-apiserver",
            etcd_servers="http://127.0.0.1:2379",
            secure_port=443,
            advertise_address=NODE,
            tls_cert_file=cert,
            tls_private_key_file=key,
            token_auth_file=self._write("tokens", f"{token},admin,admin,system:masters\n"),
            authorization_mode="RBAC",
            service_cluster_ip_range="10.96.0.0/24",
            service_account_issuer=f"https://{API}",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            kubelet_preferred_address_types="InternalIP",
            disable_admission_plugins="TaintNodesByCondition",  # with its controller, for made-up nodes
        )
        eventually(lambda: self.kubectl("get", "--raw", "/readyz", check=False) == "ok", 90)
        alone = {"kubeconfig": self.admin, "leader_elect": "false", "secure_port": 0}
        self.daemon("kube-scheduler", **alone)
        self.daemon(
            "kube-controller-manager",
            **alone,
            controllers="*,-node-lifecycle-controller",
            root_ca_file=cert,
            service_account_private_key_file=key,
        )

    def _images(self):
        folder, (user, password) = self.folder, LOGIN.split(":")
        users = self._write("users", f"{user}:{bcrypt.hashpw(password.encode(), bcrypt.gensalt(4)).decode()}")
        for port, auth in ((5000, {}), (5001, {"htpasswd": {"realm": "test", "path": str(users)}})):
            storage = {"filesystem": {"rootdirectory": f"{folder}/registry-{port}"}}
            config = {
                "version": "0.1",
                "http": {"addr": f"{REGISTRY}:{port}"},
                "storage": storage,
                "auth": auth,
            }
            self.spawn("docker-registry", "serve", self._write(f"registry-{port}.yml", config))
            self._write(f"registries/{REGISTRY}:{port}/hosts.toml", f'[host."http://{REGISTRY}:{port}"]')
        ipam = {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
        self._write("cni/10.conf", {"cniVersion": "1.0.0", "name": "pods", "type": "ptp", "ipam": ipam})
        self.daemon(
            "containerd", config=self._write("containerd.toml", CONTAINERD.format(folder=folder, pause=PAUSE))
        )
        images.meshpeer_layer(layer := folder / "layer.tar")
        self.load(images.archive(OWN_IMAGE, layer, Env=["PATH=/usr/local/bin"]))
        with layer.open("wb") as file:
            images.busybox_layer(file)
        self.load(images.archive(PAUSE, layer, Cmd=["sleep", "inf"]))
        for name in (IMAGE, PRIVATE_IMAGE):
            self.publish(name, partial(images.busybox_layer, ballast=name.encode()), Cmd=["echo", name])

    def publish(self, name, write_layer, **config):
        with (layer := self.folder / "layer.tar").open("wb") as file:
            write_layer(file)
        self.load(images.archive(name, layer, **config))
        self.run("ctr", "-n", "k8s.io", "images", "push", "--local", "--plain-http", "--user", LOGIN, name)
        return name

    def load(self, archive):
        self.run("ctr", "-n", "k8s.io", "images", "import", "--local", archive)
        archive.unlink()

    def _kubelet(self):
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "makeIPTablesUtilChains": False,
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "evictionHard": {"memory.available": "10Mi"},
            "imageGCHighThresholdPercent": 100,
            "volumeStatsAggPeriod": "2s",
            "podLogsDir": f"{self.folder}/pod-logs",
            "volumePluginDir": f"{self.folder}/plugins",
        }
        self.daemon(
            "kubelet",
            config=self._write("kubelet.json", config),
            kubeconfig=self.admin,
            root_dir=self.folder / "kubelet",
            hostname_override="real",
            node_ip=NODE,
            node_labels=",".join(f"{key}={value}" for key, value in H100.items()),
        )
        eventually(lambda: self.get("nodes"), 60)
        gpus = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "4"}}})
        self.kubectl("patch", "node", "real", "--subresource", "status", "-p", gpus)
        self.kubectl("wait", "node/real", "--for", "condition=Ready", "--timeout", "60s")
        eventually(lambda: "nvidia.com/gpu" in self.get("nodes")[0]["status"]["allocatable"], 60)

    def kubectl(self, *words, input=None, check=True):
        command = ["kubectl", "--kubeconfig", self.admin, "--cache-dir", self.folder / "cache", *words]
        text = input if input is None or isinstance(input, str) else json.dumps(input)
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def get(self, kind, namespace=JOBS):
        return json.loads(self.kubectl("get", kind, "-n", namespace, "-o", "json"))["items"]

    def helm(self, values, *options):
        chart, given = images.ROOT / "deploy/helm/meshpeer", self._write("values.json", values)
        command = ["helm", "template", "meshpeer", chart, "-n", "meshpeer", "-f", given, *options]
        return subprocess.check_output(command, text=True)

    @contextmanager
    def chart_and_buyer(self, home, **settings):
        """Install the chart on a new volume, and yield a buyer who has joined its network."""
        with chain_node("anvil", host=NODE, port=8545) as rpc:
            DevChain(rpc).install()
            (data := self.folder / home.name).mkdir()
            data.chmod(0o777)
            spec = {"capacity": {"storage": "1Ti"}, "accessModes": ["ReadWriteOnce"]}
            volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": home.name}}
            self.kubectl(
                "create", "-f", "-", input=volume | {"spec": spec | {"hostPath": {"path": str(data)}}}
            )
            values = {
                "image": OWN_IMAGE,
                "init": ["devnet", "--rpc", rpc, "--price", "2", "--payout", PAYOUT],
                "settings": {"kubernetes": SETTINGS | settings},
                "resources": {"requests": {"cpu": "0", "memory": "0"}},
            }
            self.kubectl("apply", "-f", "-", input=self.helm(values))
            buyer = Buyer(home)
            buyer.host = lambda *words: self.kubectl(
                "exec", "-n", "meshpeer", "meshpeer-0", "--", "meshpeer", *words, "--json", check=False
            )
            eventually(lambda: "addrs" in buyer.host("status"), 60)
            buyer.ctl("join", "devnet", "--rpc", rpc, "--peer", json.loads(buyer.host("status"))["addrs"][0])
            eventually(lambda: buyer.json("offers"))
            yield buyer
            buyer.ctl("agent", "stop")
            self.kubectl("delete", "statefulset,pods,pvc", "--all", "--now", "-n", "meshpeer")
            self.kubectl("label", "--overwrite", "namespace", JOBS, f"{ENFORCED}=restricted")

    def fence(self, on):
        """Pods cannot connect to the ports that Linux hands out, where the provider checks for a policy."""
        subprocess.run(
            ["nft", "-f", "-"], input=FENCE if on else "delete table inet fence", text=True, check=True
        )

    @contextmanager
    def having(self, thing, namespace="default"):
        self.kubectl("create", "-n", namespace, "-f", "-", input=thing)
        try:
            yield
        finally:
            self.kubectl("delete", "-n", namespace, "--force", "--ignore-not-found", "-f", "-", input=thing)

    def settings(self, **changes):
        """With no more rights than the chart gives."""
        return KubernetesSettings(
            **{"image": OWN_IMAGE, "kubeconfig": str(self.limited)} | SETTINGS | changes
        )

    @asynccontextmanager
    async def runtime(self, folder, **changes):
        async with open_kubernetes(self.settings(**changes), str(folder)) as runtime:
            with trio.fail_after(60):
                while len(runtime.devices) < 4:  # the last test's pods may still hold some
                    await trio.sleep(0.1)
            yield runtime
            for lease in list(runtime._pods):
                runtime.release(lease)
