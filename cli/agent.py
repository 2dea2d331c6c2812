"""The agent's process. The SDK starts it, and reads one line from it: "ready", or why not."""

import os
import socket
import sys
import time

from meshpeer.cli.daemon import run_node, start_logging
from meshpeer.protocol.errors import MeshError
from meshpeer.sdk.home import Home

OTHER_AGENT_S = 60


def _become_the_agent(home: Home) -> bool:
    """False if another process gets there first. One that is on its way out is waited for."""
    deadline = time.monotonic() + OTHER_AGENT_S
    while home.lock("agent") is None:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(home.socket("agent"))) == 0:
                return False
        if time.monotonic() > deadline:
            raise MeshError(f"Another agent holds {home.path}/agent.lock, and does not answer.")
        time.sleep(0.05)
    return True


def main() -> None:
    if os.fork():  # so that whoever started us is not left with a child to reap
        os._exit(0)
    home, starter = Home(sys.argv[1]), os.fdopen(os.dup(1), "w")
    log = os.open(home.path / "agent.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(log, 1)
    os.dup2(log, 2)

    def tell(line: str) -> None:
        if starter.closed:
            print(line, flush=True)
            return
        try:
            with starter:
                starter.write(line + "\n")
        except BrokenPipeError:  # the command was interrupted, and may think that it left nothing running
            os._exit(1)

    try:
        if not _become_the_agent(home):
            return tell("ready")
        from meshpeer.peer.config.settings import BuyerSettings, NetworkSettings, load
        from meshpeer.peer.node.adapters import run_agent

        network = load(NetworkSettings, home.network_file)
        own = load(BuyerSettings, home.buyer_file) if home.buyer_file.exists() else BuyerSettings()
        start_logging(own.log_format)
        run_node(
            lambda: run_agent(
                home.path, network, own.preferences, home.socket("agent"), lambda: tell("ready")
            )
        )
    except MeshError as error:
        tell(str(error))
    os._exit(0)  # all is on disk, and tearing the interpreter down would keep `agent stop` waiting


if __name__ == "__main__":
    main()
