"""Small wheels, and an image with a Python to install them for."""

import io
import re
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

from images import UNUSED, busybox_layer

STDLIB = Path(sysconfig.get_path("stdlib"))
SITE = f"usr/local/lib/{STDLIB.name}/site-packages"


def package_files(name, version, requires=()):
    """A module with a VERSION, and a command of the same name that runs a script as `python` would."""
    info = f"{name}-{version}.dist-info"
    description = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    main = "def main():\n    import runpy, sys\n    runpy.run_path(sys.argv[1])\n"
    files = {
        f"{name}.py": f"VERSION = {version!r}\n{main}",
        f"{info}/METADATA": description + "".join(f"Requires-Dist: {each}\n" for each in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))}


def wheel(folder, name, version, requires=()):
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for inside, text in package_files(name, version, requires).items():
            archive.writestr(zipfile.ZipInfo(inside), text)
    return path


def python_layer(file):
    """Busybox, this machine's Python with pip in /usr/local, and a package `baked` that is in no index."""
    baked = {f"{SITE}/{path}": (text, 0o644, 0) for path, text in package_files("baked", "1.0").items()}
    launcher = "#!/usr/local/bin/python3\nfrom {} import main\nraise SystemExit(main())\n"
    baked["usr/local/bin/baked"] = launcher.format("baked"), 0o755, 0
    baked["usr/local/bin/pip"] = launcher.format("pip._internal.cli.main"), 0o755, 0
    baked["etc/passwd"] = "root:x:0:0::/root:/bin/sh\n", 0o644, 0
    busybox_layer(busybox := io.BytesIO(), files={"root": (None, 0o700, 0), "tmp": (None, 0o1777, 0)} | baked)
    busybox.seek(0)
    binaries = [sys.executable, Path(sys.executable).with_name("uv"), *STDLIB.glob("lib-dynload/*.so")]
    linked = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout

    def is_used(entry):
        return None if any(map(Path(entry.name).match, UNUSED)) else entry

    with tarfile.open(fileobj=file, mode="w", dereference=True) as tar, tarfile.open(fileobj=busybox) as base:
        tar.add(STDLIB, f"usr/local/lib/{STDLIB.name}", filter=is_used)
        for pip in Path(sysconfig.get_path("purelib")).glob("pip*"):
            tar.add(pip, f"{SITE}/{pip.name}")
        for entry in base:
            tar.addfile(entry, base.extractfile(entry) if entry.isfile() else None)
        for name in ("python", "python3"):
            tar.add(sys.executable, f"usr/local/bin/{name}")
        for library in set(re.findall(r"\s(/\S+) \(0x", linked)):
            tar.add(library, f"lib/{Path(library).name}" if "libpython" in library else library)


def import_small_python(site, name, changes=()):
    python_layer(layer := io.BytesIO())
    changes = ["ENV PATH=/usr/local/bin:/bin", *changes]
    site.api.import_image_from_data(layer.getvalue(), *name.rsplit(":", 1), changes=changes)
