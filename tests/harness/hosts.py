"""A devnet of two hosts, either of which a test may drain, kill and start again."""

import os
import signal
from contextlib import ExitStack, contextmanager

from site_with_docker import IMAGE
from support import Buyer, alive, eventually

from meshpeer.peer.config.settings import ProviderSettings
from meshpeer.peer.config.settings_file import load, save


class TwoHosts:
    """With a `site`, the jobs run in containers of that `image`."""

    devnet_options = "--peers", "2"

    def __init__(self, home, site=None, image=None, gpus="h100"):
        self.gpus = gpus
        self.site, self.image = site, ("--image", image) if site else ()
        self.buyer = Buyer(home, (*site.inside, "env", f"DOCKER_HOST={site.url}") if site else ())
        self._stack, self._restarted = ExitStack(), []

    def __enter__(self):
        runtime = "docker" if self.site else "process"
        self._stack.callback(lambda: [provider.wait() for provider in self._restarted])
        self._stack.enter_context(
            self.buyer.devnet(*self.devnet_options, "--gpus", self.gpus, "--runtime", runtime)
        )
        return self

    def __exit__(self, *error):
        self._stack.close()

    def ctl(self, *words, script, **options):
        return self.buyer.ctl(*words, *self.image, "--", "sh", "-c", script, **options)

    def run(self, *words, script, **options):
        return self.buyer.json("run", *words, *self.image, "--", "sh", "-c", script, **options)

    def detach(self, *words, **options):
        return self.run("--detach", *words, **options)["id"]

    def host_of(self, job):
        provider = self.buyer.json("status", job)["attempts"][-1]["provider"]
        return self.buyer.hosts[[peer["id"] for peer in self.buyer.net["peers"]].index(provider)]

    def kill(self, host):
        """As by a power cut: its containers end too."""
        os.kill(pid := int((host.home / "provider.lock").read_text()[:10]), signal.SIGKILL)
        leases = {path.name for path in host.home.glob("networks/*/provider/leases/*")}
        for container in self.site.api.containers() if self.site else ():
            if container["Labels"].get("meshpeer.lease") in leases:
                self.site.api.remove_container(container["Id"], force=True)
        eventually(lambda: not alive(pid))

    def start(self, host):
        with (host.home / "provider.log").open("ab") as log:
            self._restarted.append(host.spawn("run", stdout=log, stderr=log))
        eventually(lambda: host.spawn("status").communicate()[0].startswith(b"network"), 60)

    def restart(self, host):
        self.kill(host)
        self.start(host)

    def restart_provider(self, host):
        """As for an upgrade: its containers stay."""
        os.kill(pid := host.json("status")["pid"], signal.SIGTERM)
        eventually(lambda: not alive(pid), 60)
        self.start(host)

    @contextmanager
    def killed(self, job):
        self.kill(host := self.host_of(job))
        try:
            yield
        finally:
            self.start(host)

    @contextmanager
    def drained(self, job):
        (host := self.host_of(job)).ctl("drain", "--now")
        try:
            yield
        finally:
            host.ctl("drain", "--undo")


class PullingHosts(TwoHosts):
    """Docker hosts on one engine, which pull from the site's registry. `host` is the cheapest."""

    def __init__(self, home, site, *devnet_options):
        super().__init__(home, site, IMAGE, gpus="h100:2")
        self.devnet_options = devnet_options

    def __enter__(self):
        super().__enter__()
        self.host = self.buyer.hosts[0]
        for host in self.buyer.hosts:
            self._configure(host, docker={"default_image": IMAGE, "local_images": ()})
        return self

    def _configure(self, host, docker, **changes):
        settings = load(ProviderSettings, path := host.home / "meshpeer.toml")
        save(
            settings.model_copy(update=changes | {"docker": settings.docker.model_copy(update=docker)}), path
        )
        return host.json("reload")

    @contextmanager
    def configured(self, **changes):
        before = (path := self.host.home / "meshpeer.toml").read_text()
        try:
            yield self._configure(self.host, **changes)
        finally:
            path.write_text(before)
            self.host.ctl("reload")
