"""An operator's site, in three network namespaces with no route out.

`host` runs dockerd, and whatever is started with `inside`. `lan` is its neighbour, on a private and a
public subnet. `internet` is behind the host's default route, and has an open and a private registry.
"""

import io
import json
import os
import subprocess
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

import bcrypt
import docker
import trio
from images import busybox_layer
from namespaces import Namespaces
from support import eventually

from meshpeer.peer.config.settings import DockerSettings
from meshpeer.peer.node.adapters import find_gpus
from meshpeer.peer.runtimes.docker.runtime import open_docker
from meshpeer.peer.runtimes.registry import find_digest

INTERNET, PRIVATE_LAN, PUBLIC_LAN, HOST = "198.51.100.7", "192.168.77.2", "203.0.113.2", "192.168.77.1"
OPEN, PRIVATE = f"{INTERNET}:5000", f"{INTERNET}:5001"
MAPPED_ROOT = 500_000
IMAGE, LOGIN = f"{OPEN}/tools/busybox:1", "alice:wonderland"


class Site(Namespaces):
    PROGRAMS = (*Namespaces.PROGRAMS, "dockerd", "docker-registry", "busybox", "iptables")

    def __init__(self, remapped=True, engine_disk=None):
        """A `remapped` engine runs its containers in a user namespace. `engine_disk` is a size for mount."""
        super().__init__()
        self.remapped, self.engine_disk = remapped, engine_disk

    def _remap(self, mounts):
        """Gives the user `daemon` a range of ids, in a copy of /etc that only the engine sees."""
        self.folder.chmod(0o711)
        for name in ("etc", "etc-work"):
            (self.folder / name).mkdir()
        for name in ("subuid", "subgid"):
            (self.folder / "etc" / name).write_text(f"daemon:{MAPPED_ROOT}:65536\n")
        layers = f"lowerdir=/etc,upperdir={self.folder}/etc,workdir={self.folder}/etc-work"
        subprocess.run(["nsenter", mounts, "mount", "-t", "overlay", "etc", "-o", layers, "/etc"], check=True)
        return {"userns-remap": "daemon"}

    def _build(self):
        made = [self.namespace() for _ in range(3)]
        self.host = made[0]
        (host, self.inside), (lan, self.lan), (net, internet) = ((each.pid, each.inside) for each in made)
        for inside, script in [
            (
                self.inside,
                f"link add lan type veth peer eth netns {lan}; link add wan type veth peer eth netns {net}",
            ),
            (self.inside, f"addr add {HOST}/24 dev lan; addr add 203.0.113.1/24 dev lan; link set lan up"),
            (self.inside, "addr add 192.0.2.2/30 dev wan; link set wan up; route add default via 192.0.2.1"),
            (
                self.lan,
                f"addr add {PRIVATE_LAN}/24 dev eth; addr add {PUBLIC_LAN}/24 dev eth; link set eth up",
            ),
            (internet, f"addr add 192.0.2.1/30 dev eth; addr add {INTERNET}/32 dev lo; link set eth up"),
        ]:
            commands = script.replace("; ", "\n")
            subprocess.run([*inside, "ip", "-batch", "-"], input=commands.encode(), check=True)
        (self.folder / "www").mkdir()
        (self.folder / "www/index.html").write_text("reached")
        for inside in (self.inside, self.lan, internet):
            self.spawn(*inside, "busybox", "httpd", "-f", "-p", "8000", "-h", self.folder / "www")
        user, password = LOGIN.split(":")
        (self.folder / "users").write_bytes(
            f"{user}:".encode() + bcrypt.hashpw(password.encode(), bcrypt.gensalt(4))
        )
        for address, auth in [
            (OPEN, {}),
            (PRIVATE, {"htpasswd": {"realm": "test", "path": f"{self.folder}/users"}}),
        ]:
            storage = {"filesystem": {"rootdirectory": f"{self.folder}/registry-{address[-1]}"}}
            config = {"version": "0.1", "http": {"addr": address}, "storage": storage, "auth": auth}
            (path := self.folder / f"registry-{address[-1]}.yml").write_text(json.dumps(config))
            self.spawn(*internet, "docker-registry", "serve", path)
        self.url = f"unix://{self.folder}/docker.sock"
        config = {
            "hosts": [self.url],
            "insecure-registries": [OPEN, PRIVATE],
            "shutdown-timeout": 1,
            **{key: f"{self.folder}/{key}" for key in ("data-root", "exec-root", "pidfile")},
        }
        if self.remapped:
            config |= self._remap(f"--mount=/proc/{host}/ns/mnt")
        (self.folder / "daemon.json").write_text(json.dumps(config))
        if self.engine_disk:
            self._mount_engine_disk(f"--mount=/proc/{host}/ns/mnt")
        self.start_engine()
        self.publish(IMAGE)

    def _mount_engine_disk(self, mounts):
        """Only what is started with `inside` sees it. It is in memory, so that filling it is quick."""
        (root := self.folder / "data-root").mkdir()
        self.inside += (mounts, f"--wd={os.getcwd()}")
        subprocess.run(
            [*self.inside, "mount", "-t", "tmpfs", "-o", f"size={self.engine_disk}", "x", root], check=True
        )

    @contextmanager
    def engine_disk_filled(self):
        """It leaves about 800 MB: too little for a new job, and enough for those that run."""
        subprocess.run(
            [*self.inside, "fallocate", "-l", "700M", self.folder / "data-root/filler"], check=True
        )
        try:
            yield
        finally:
            subprocess.run([*self.inside, "rm", self.folder / "data-root/filler"], check=True)

    def start_engine(self):
        inside = *self.host.inside, f"--mount=/proc/{self.host.pid}/ns/mnt"
        self._engine = self.spawn(*inside, "dockerd", "--config-file", self.folder / "daemon.json")
        self.api = eventually(self._connect, 60)

    def stop_engine(self):
        self._engine.terminate()
        self._engine.wait()

    def serve_mirror(self, port=5002):
        """Serve the open registry's images on the host's loopback too. Returns the port."""
        config = json.loads((self.folder / "registry-0.yml").read_text()) | {
            "http": {"addr": f"127.0.0.1:{port}"}
        }
        (path := self.folder / "mirror.yml").write_text(json.dumps(config))
        self.spawn(*self.inside, "docker-registry", "serve", path)
        eventually(lambda: f":{port} " in self.host.run("ss", "-ltn"))
        return port

    def docker(self, *words):
        return subprocess.check_output(["docker", "--host", self.url, *words])

    def _connect(self):
        with suppress(docker.errors.DockerException):
            return docker.APIClient(self.url)

    def build(self, name, ballast=0, changes=(), files=None):
        """Busybox, with a file of random bytes that makes the image one of a kind."""
        busybox_layer(archive := io.BytesIO(), os.urandom(ballast + 16), files)
        repository, _, tag = name.rpartition(":")
        self.api.import_image_from_data(archive.getvalue(), repository, tag, changes=list(changes))

    def publish(self, name, **options):
        self.build(name, **options)
        login = dict(zip(("username", "password"), LOGIN.split(":"), strict=True))
        assert "error" not in (said := self.api.push(name, auth_config=login)), said
        self.api.remove_image(name)

    @asynccontextmanager
    async def runtime(self, folder, owner=None, **settings):
        """From outside the host's namespace, where the firewall cannot be enforced."""

        def find_digest_inside(*arguments):
            with self.host.entered():
                return trio.run(find_digest, *arguments)

        settings = DockerSettings(**{"url": self.url, "default_image": IMAGE, "internet": False} | settings)
        gpus = find_gpus("h100:8").devices
        async with open_docker(settings, owner or os.urandom(4).hex(), folder, gpus) as runtime:
            runtime.images.find_digest = partial(trio.to_thread.run_sync, find_digest_inside)
            yield runtime
