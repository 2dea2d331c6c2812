"""A small process that runs one job at a time for the process runtime, and owns all of its children.

As a subreaper it inherits whatever the job leaves behind, even after setsid or a double fork. If the
provider dies, its socket closes and it kills the job. It is run by path. If its jobs belong in the namespaces
of a `netns/holder.py` process, that process's pid is its argument.

Each of the provider's commands is one letter. `R` and `Q` start a job, and come with three descriptors, a
length and the pickled job. For `R` only, the supervisor answers `+` once the job has started. When the job
ends, it sends the exit code as one byte. The letters in `SIGNALS` signal the running job.
"""

import ctypes
import fcntl
import os
import pickle
import runpy
import select
import signal
import socket
import subprocess
import sys
import termios
from contextlib import suppress

PR_SET_CHILD_SUBREAPER = 36
SIGNALS = {
    b"F": (signal.SIGSTOP,),
    b"T": (signal.SIGCONT,),
    b"S": (signal.SIGTERM, signal.SIGCONT),
    b"K": (signal.SIGKILL,),
}


def signal_all(number: int) -> None:
    import psutil  # most jobs end by themselves, and never need it

    reached: set[int] = set()
    while fresh := [child for child in psutil.Process().children(recursive=True) if child.pid not in reached]:
        for child in fresh:
            reached.add(child.pid)
            with suppress(psutil.Error):
                child.send_signal(number)
        if number not in (signal.SIGSTOP, signal.SIGKILL):
            return  # after any other signal the job may keep forking, so one pass must do


def reap_all() -> None:
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                signal_all(signal.SIGKILL)
                os.waitpid(-1, 0)


def take_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def spawn(provider: socket.socket, pipes: list[int]) -> "subprocess.Popen[bytes] | int":
    """Read a job from the provider, and start it. If it cannot start, return the exit code for that."""
    size = int.from_bytes(provider.recv(4, socket.MSG_WAITALL))
    command, env, folder = pickle.loads(provider.recv(size, socket.MSG_WAITALL))
    source, out, err = pipes
    try:
        return subprocess.Popen(
            command,
            env=env,
            cwd=folder,
            stdin=source,
            stdout=out,
            stderr=err,
            start_new_session=True,
            preexec_fn=take_terminal if os.isatty(source) else None,
        )
    except (OSError, ValueError) as error:
        absent = isinstance(error, FileNotFoundError)
        cause = "no such command" if absent else getattr(error, "strerror", error)
        os.write(err, f"meshpeer: cannot run {command[0]!r:.200}: {cause}\n".encode())
        return 127 if absent else 126
    finally:
        for pipe in pipes:
            os.close(pipe)


def watch(provider: socket.socket, job: "subprocess.Popen[bytes]", child_ended: int) -> int:
    """Pass the provider's signals on until the job ends, and return its exit code."""
    stopping = False
    code = None
    while True:
        try:
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                if pid == job.pid:
                    code = job.returncode = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            break
        if code is not None and not stopping:  # when asked to stop, the children get their grace too
            break
        ready = select.select([provider.fileno(), child_ended], [], [])[0]
        if child_ended in ready:
            os.read(child_ended, 4096)
        if provider.fileno() in ready:
            letter = provider.recv(1)
            if not letter:
                raise ConnectionResetError
            if letter == b"S":
                stopping = True
            for number in SIGNALS[letter]:
                signal_all(number)
    with suppress(OSError):
        os.killpg(job.pid, signal.SIGKILL)  # without subreapers, only its process group finds its children
    assert code is not None
    return code if code >= 0 else 128 - code


def main() -> None:
    provider = socket.socket(fileno=0)
    for holder in sys.argv[1:]:
        runpy.run_path(os.path.join(os.path.dirname(__file__), "../netns/holder.py"))["join"](holder)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child_ended, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    # Use empty handlers, since a job would inherit SIG_IGN. Only the provider ends a supervisor.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    try:
        while True:
            letter, pipes, _, _ = socket.recv_fds(provider, 1, 3)
            if not letter:
                break
            if letter not in b"RQ":
                continue  # a signal for a job that had just ended
            job = spawn(provider, pipes)
            if letter == b"R":
                provider.sendall(b"+")
            code = job if isinstance(job, int) else watch(provider, job, child_ended)
            reap_all()
            provider.sendall(bytes([code]))
    except (ConnectionError, EOFError):
        pass
    finally:
        reap_all()


if __name__ == "__main__":
    main()
