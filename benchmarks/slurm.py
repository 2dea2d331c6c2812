"""A Slurm cluster of one node. Its daemons listen on every address, so the caller is in a namespace."""

import os
import shlex
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support import eventually

CONFIG = """
ClusterName=bench
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
CommunicationParameters=NoAddrCache
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus}
PartitionName=all Nodes=ALL Default=YES
"""


@contextmanager
def slurm(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "use `make bench`, which makes a namespace"
    folder = Path(folder)
    folder.mkdir(0o755)
    key = folder / "munge.key"
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    host = os.uname().nodename.partition(".")[0]
    config = folder / "slurm.conf"
    config.write_text(CONFIG.format(folder=folder, host=host, cpus=os.cpu_count()))
    os.environ["SLURM_CONF"] = str(config)
    files = {"key-file": key, "socket": "munge.sock", "pid-file": "munge.pid", "seed-file": "munge.seed"}
    munged = [
        "munged",
        "--foreground",
        "--force",
        *(f"--{name}={folder / file}" for name, file in files.items()),
    ]
    with ExitStack() as stack, open(folder / "log", "w") as log:
        for daemon in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            stack.callback(stack.enter_context(subprocess.Popen(daemon, stdout=log, stderr=log)).terminate)
            eventually((folder / "munge.sock").exists)
        eventually(lambda: subprocess.run(["sinfo", "-ho", "%t"], capture_output=True).stdout == b"idle\n")
        yield


def shipping(source, scratch):
    """The command that gives a job a copy of the folder, and runs `true` there."""
    source, scratch = shlex.quote(str(source)), shlex.quote(str(scratch))
    unpack = (
        f"mkdir {scratch}/work && tar -xf {scratch}/there.tar -C {scratch}/work && cd {scratch}/work && true"
    )
    allocated = f"sbcast {scratch}/here.tar {scratch}/there.tar && srun sh -c {shlex.quote(unpack)}"
    return [
        "sh",
        "-c",
        f"tar -cf {scratch}/here.tar -C {source} . && salloc -Q sh -c {shlex.quote(allocated)}",
    ]
