"""Which of a devnet's processes load web3, and that they stay safe once they have."""

import re
import socket
from http.client import HTTPConnection

from meshpeer.sdk.home import Home


def post_deep_json(home):
    connection = HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(str(Home(home).socket("agent")))
    connection.request("POST", "/v1/jobs", b"[" * 10**6, {"Content-Type": "application/json"})
    status = connection.getresponse().status
    connection.close()
    return status


def test_no_job_loads_web3_in_the_agent(buyer):
    def agent_has_loaded_web3():
        return re.search(r"\| +web3$", (buyer.home / "agent.log").read_text(), re.MULTILINE)

    with buyer.devnet("--peers", "1"):
        buyer.ctl("agent", "stop")
        buyer.ctl("offers", env={"PYTHONPROFILEIMPORTTIME": "1"})  # starts an agent that logs its imports
        buyer.ctl("run", "true")  # opens and funds a channel
        buyer.ctl("run", "true")
        assert not agent_has_loaded_web3()

        buyer.ctl("channels", "recover")  # decodes events
        assert agent_has_loaded_web3()
        assert post_deep_json(buyer.home) == 400
        buyer.ctl("run", "true")
