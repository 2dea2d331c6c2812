"""Container images made from this machine's files, since no public registry can be reached."""

import hashlib
import importlib.metadata
import io
import json
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).parents[2]
PACKAGES = "cli", "gpu", "ledger", "market", "peer", "protocol", "sdk", "simulations"
UNUSED = "test", "tests", "_tests", "config-3*", "idlelib", "ensurepip", "*.opt-?.pyc", "site-packages"
ACCOUNTS = {
    "etc/passwd": ("root:x:0:0::/root:/bin/sh\napp:x:1000:100::/home/app:/bin/sh\n", 0o644, 0),
    "etc/group": ("root:x:0:\nusers:x:100:\n", 0o644, 0),
    "root": (None, 0o700, 0),
    "root/conda/bin/python": ("#!/bin/sh\necho the python of conda\n", 0o755, 0),
    "home/app": (None, 0o700, 1000),
    "home/app/.cache": (None, 0o700, 1000),
    "home/app/.cache/model": ("baked weights\n", 0o600, 1000),
    "data": (None, 0o755, 1000),
    "data/seed": ("under a volume\n", 0o644, 1000),
    "tmp": (None, 0o1777, 0),
    "tmp/left": ("from the build\n", 0o644, 0),
}


def _add(tar, name, data, mode=0o644):
    (entry := tarfile.TarInfo(name)).size, entry.mode = len(data), mode
    tar.addfile(entry, io.BytesIO(data))


def archive(name, layer, arch=None, **settings):
    """Beside the layer, as `docker save` would write it."""
    with layer.open("rb") as file:
        layers = [f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"]
    arch = arch or {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    config = {
        "architecture": arch,
        "os": "linux",
        "config": {"Env": ["PATH=/bin"]} | settings,
        "rootfs": {"type": "layers", "diff_ids": layers},
    }
    with tarfile.open(path := layer.with_suffix(".image"), "w", dereference=True) as tar:
        tar.add(layer, "layer.tar")
        _add(tar, "config.json", json.dumps(config).encode())
        listed = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
        _add(tar, "manifest.json", json.dumps(listed).encode())
    layer.unlink()
    return path


def busybox_layer(file, ballast=b"", files=None):
    """`files` has the text, mode and owner of each further path. A folder has no text."""
    busybox = shutil.which("busybox")
    with tarfile.open(fileobj=file, mode="w") as tar:
        tar.add(busybox, "bin/busybox")
        for applet in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
            link = tarfile.TarInfo(f"bin/{applet}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
        _add(tar, "ballast", ballast)
        for path, (text, mode, owner) in (files or {}).items():
            entry = tarfile.TarInfo(path)
            entry.type = tarfile.DIRTYPE if text is None else tarfile.REGTYPE
            entry.size, entry.mode, entry.uid, entry.gid = len(text or ""), mode, owner, owner
            tar.addfile(entry, io.BytesIO((text or "").encode()))


def meshpeer_layer(path):
    """As deploy/Dockerfile lays it out: Python in /usr/local, with the pinned packages and ours."""
    stdlib, packages = (Path(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib"))
    there, tops = f"usr/local/lib/{stdlib.name}", set()
    for name in re.findall(r"(?m)^[\w.-]+", (ROOT / "requirements/kubernetes.txt").read_text()):
        for found in importlib.metadata.distributions(name=name):
            tops |= {file.parts[0] for file in found.files} - {"..", "__pycache__"}
    binaries = [
        find_uv_bin(),
        sys.executable,
        *stdlib.glob("lib-dynload/*.so"),
        *(so for top in tops for so in (packages / top).rglob("*.so")),
    ]
    linked = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    libraries = {
        found for found in re.findall(r"\s(/\S+) \(0x", linked) if not found.startswith(str(packages))
    }
    subprocess.run([sys.executable, "-m", "compileall", "-q", *PACKAGES], cwd=ROOT, check=True)
    script = b"#!/usr/local/bin/python\nfrom meshpeer.cli.meshpeer import main\nmain()\n"
    with tarfile.open(path, "w", dereference=True) as tar:

        def add(source, name):
            tar.add(
                source, name, filter=lambda entry: None if any(map(Path(entry.name).match, UNUSED)) else entry
            )

        add(stdlib, there)
        add(sys.executable, "usr/local/bin/python")
        add(find_uv_bin(), "usr/local/bin/uv")
        _add(tar, "usr/local/bin/meshpeer", script, 0o755)
        for library in libraries:
            add(library, f"lib/{Path(library).name}" if "libpython" in library else library)
        for top in tops:
            add(packages / top, f"{there}/site-packages/{top}")
        for package in PACKAGES:
            add(ROOT / package, f"{there}/site-packages/meshpeer/{package}")
