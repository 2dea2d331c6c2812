"""The agent's process. The SDK starts it and reads one line from it: "ready", or the reason why it failed."""

import os
import socket
import sys
import time

from meshpeer.cli.daemon import run_node, start_logging
from meshpeer.protocol.errors import MeshError
from meshpeer.sdk.home import Home

WAIT_FOR_OTHER_AGENT_S = 60


def _take_agent_lock(home: Home) -> bool:
    """Take the home's agent lock. Return False if another agent holds it and answers.

    If the other agent does not answer, it is starting or stopping, so wait for it.
    """
    deadline = time.monotonic() + WAIT_FOR_OTHER_AGENT_S
    while home.lock("agent") is None:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(home.socket("agent"))) == 0:
                return False
        if time.monotonic() > deadline:
            raise MeshError(f"Another agent holds {home.path}/agent.lock, and does not answer.")
        time.sleep(0.05)
    return True


def main() -> None:
    home = Home(sys.argv[1])
    starter_pipe = os.fdopen(os.dup(1), "w")
    log = os.open(home.path / "agent.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(log, 1)
    os.dup2(log, 2)

    def report(line: str) -> None:
        """Send the first line to the process that started us, and any later line to the log."""
        if starter_pipe.closed:
            print(line, flush=True)
            return
        try:
            with starter_pipe:
                starter_pipe.write(line + "\n")
        except BrokenPipeError:  # The command was interrupted, and may assume that no agent is running.
            os._exit(1)

    try:
        if not _take_agent_lock(home):
            report("ready")
            return
        from meshpeer.peer.config.settings import BuyerSettings, NetworkSettings
        from meshpeer.peer.config.settings_file import load
        from meshpeer.peer.node.adapters import run_agent

        network = load(NetworkSettings, home.network_file)
        settings = load(BuyerSettings, home.buyer_file) if home.buyer_file.exists() else BuyerSettings()
        start_logging(settings.log_format)
        run_node(
            lambda: run_agent(
                home.path, network, settings.preferences, home.socket("agent"), lambda: report("ready")
            )
        )
    except MeshError as error:
        report(str(error))
    # Everything is on disk. A normal shutdown of the interpreter would keep `agent stop` waiting.
    os._exit(0)


if __name__ == "__main__":
    main()
