"""An image of this machine's own Python and PyTorch, since no registry can be reached."""

import importlib.metadata
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import BIN, missing

TORCH = "torch sympy mpmath networkx jinja2 markupsafe fsspec filelock typing_extensions"
TORCHRUN = "#!/venv/bin/python\nfrom torch.distributed.run import main\nmain()\n"
UNUSED = ["test", "tests", "include", "config-3*", "idlelib", "ensurepip", "*.opt-?.pyc"]


def with_requirements(*names):
    """These packages, and the installed ones that they need."""
    found, waiting = {}, list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found and (package := next(importlib.metadata.distributions(name=name), None)):
            found[name] = None
            needs = map(Requirement, package.requires or ())
            waiting += (each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""}))
    return [name for name in found if not name.startswith(("nvidia", "cuda", "triton"))]


def import_python(site, name, scratch, more=()):
    try:
        files = [file for package in (*TORCH.split(), *more) for file in importlib.metadata.files(package)]
    except importlib.metadata.PackageNotFoundError as error:
        missing(f"{error} is not installed")
    packages, stdlib = (Path(sysconfig.get_path(kind)) for kind in ("purelib", "stdlib"))
    tops = {packages / file.parts[0] for file in files if file.parts[0] not in ("..", "__pycache__")}
    binaries = [sys.executable, *stdlib.glob("lib-dynload/*.so"), *packages.glob("torch/lib/*.so")]
    binaries += (so for top in tops if top.name != "torch" for so in top.rglob("*.so"))
    linked = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    libraries = {path for path in re.findall(r"\s(/\S+) \(0x", linked) if not path.startswith(str(packages))}
    own = [path for path in stdlib.iterdir() if not path.name.endswith("-packages")]
    # The environment is moved, since it may be under /tmp, which a job's own would hide.
    (torchrun := scratch / "torchrun").write_text(TORCHRUN)
    torchrun.chmod(0o755)
    wanted = [
        *tops,
        *own,
        *libraries,
        BIN / "python",
        torchrun,
        Path(sys.prefix, "pyvenv.cfg"),
        "/bin/sh",
    ]
    excluded = [f"--exclude={root}/{part}" for root in (stdlib, packages / "torch") for part in UNUSED]
    command = [
        "tar",
        "--create",
        "--dereference",
        "--hard-dereference",
        "--absolute-names",
        f"--transform=s|^{torchrun}|/venv/bin/torchrun|;s|^{sys.prefix}|/venv|",
        *excluded,
        *map(str, wanted),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as tar:
        pieces = iter(lambda: tar.stdout.read(2**20), b"")
        site.api.import_image_from_data(pieces, *name.split(":"), changes=["ENV PATH=/venv/bin:/bin"])
    assert tar.returncode == 0
