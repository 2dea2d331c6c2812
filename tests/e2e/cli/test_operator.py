"""An operator's commands, on a real devnet."""

import socket

from support import Host, eventually

from meshpeer.simulations.devnet import free_ports


def test_drain_finishes_jobs_and_takes_no_more_until_undone(shared):
    host = shared.hosts[2]
    job = shared.detach("--gpu", "a100", "sh", "-c", "echo up; sleep 1.5")
    shared.first_line(job)
    assert host.json("drain", "--wait")["draining"]
    assert shared.json("status", job)["state"] == "succeeded"
    assert "drain --undo" in host.ctl("status").stdout.decode()
    assert "No host matches" in shared.ctl("run", "--gpu", "a100", "true", code=125).stderr
    host.ctl("drain", "--undo")
    eventually(lambda: shared.json("offers", "--gpu", "a100"))
    shared.ctl("run", "--gpu", "a100", "true")


def test_status_says_who_is_cheaper_and_shows_unknown_readings_as_unknown(shared):
    status = shared.hosts[1].json("status")
    assert (
        "1 other host cheaper for the h100, from 2.00 USDC against your 2.25. They fill first."
        in status["advice"]
    )
    assert (status["gpus"][0]["simulated"], status["gpus"][0]["telemetry"]["xid"]) == (True, None)
    assert "(simulated)" in shared.hosts[1].ctl("status").stdout.decode()


def test_the_doctor_passes_a_live_provider(shared):
    assert [finding["ok"] for finding in shared.hosts[1].json("doctor")] == [True] * 5
    assert "drain --wait" in shared.hosts[1].ctl("benchmark", code=1).stderr


def test_from_init_to_a_diagnosis_of_each_fault(shared, tmp_path):
    host, (port, closed) = Host(tmp_path), free_ports(2)
    host.ctl(
        *("init", "devnet", "--peer", shared.net["peers"][0]["addrs"][0], "--rpc", shared.net["rpc_url"]),
        *("--price", "$3", "--payout", shared.net["peers"][0]["payout_address"], "--simulate", "h100:2"),
        *("--listen", f"/ip4/127.0.0.1/tcp/{port}", "--runtime", "process"),
    )
    findings = host.json("doctor")
    assert [finding["ok"] for finding in findings] == [True] * 5
    assert "passed the challenge" in findings[0]["detail"]
    assert [(row["backend"], row["simulated"], row["doubt"]) for row in host.json("benchmark")] == [
        ("numpy", True, None)
    ]

    is_open = (config := tmp_path / "meshpeer.toml").read_text()
    broken = is_open.replace('"process"', f'"docker"\nannounce = ["/ip4/127.0.0.1/tcp/{closed}"]')
    config.write_text(broken.replace(shared.net["rpc_url"], f"http://127.0.0.1:{closed}"))
    said = host.ctl("doctor", code=1, env={"DOCKER_HOST": f"unix://{tmp_path}/none"}).stdout.decode()
    assert [line.split()[0] for line in said.splitlines()] == ["ok", *["FAILED"] * 4, "ok"]
    assert all(fix in said for fix in ("Install and start it", "Check the node", "forward the port"))

    config.write_text(is_open)
    with socket.create_server(("127.0.0.1", port)):
        assert "Change `listen`" in host.ctl("run", code=1).stderr
        assert b"Change `listen`" in host.ctl("doctor", code=1).stdout
