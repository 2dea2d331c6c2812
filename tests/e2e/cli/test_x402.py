"""Buying over HTTP with x402's own clients. tests/e2e/cli/test_containers.py does it with an image."""

import base64
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
from support import Buyer, alive, eventually, node_client
from x402.mechanisms.evm.batch_settlement.client import RefundOptions
from x402_buyer import SCHEMES, X402Buyer, new_account

from meshpeer.simulations.dev_chain import DevChain

PRICE = 2_000_000 * 60 // 3600
ORDER = {"command": ["echo", "hi"], "seconds": 60}
each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    owner = Buyer(tmp_path_factory.mktemp("shop"))
    owner.payers = [new_account() for _ in range(14)]
    listed = [word for payer in owner.payers for word in ("--x402", payer.address)]
    with owner.devnet("--peers", "1", "--gpus", "h100:2", *listed) as net:
        owner.peer, owner.host, owner.chain = net["peers"][0], owner.hosts[0], DevChain(net["rpc_url"])
        owner.url, owner.restarted = owner.peer["x402_url"], None
        yield owner
        books = owner.host.json("earnings", "--reconcile")
        assert books["reconciliation"]["booked"] == books["earned"]
        assert owner.host.json("claim")["claimed"] == owner.chain.balance(owner.peer["payout_address"])
    if owner.restarted:
        owner.restarted.wait()


@pytest.fixture
def payer(shop):
    return shop.payers.pop()


@pytest.fixture
def client(shop, payer, scheme):
    return X402Buyer(shop.url, payer, scheme, shop.chain.url)


def spent(shop, payer):
    return 10**9 - shop.chain.balance(payer.address)


@each_scheme
def test_pay_run_and_fetch(shop, payer, client, scheme, tmp_path):
    script = (
        "echo $WORD; echo oops >&2; mkdir $MESH_OUTPUT/a; echo '<script>' > $MESH_OUTPUT/a/b.html; exit 3"
    )
    job = client.run(f"ln -s /etc/passwd $MESH_OUTPUT/link; {script}", env={"WORD": "hello"})
    assert (job["state"], job["exit_code"], job["cost"]) == ("failed", 3, PRICE)
    assert [client.get(f"{job['url']}/logs", stream=s).text for s in ("stdout", "stderr")] == [
        "hello\n",
        "oops\n",
    ]
    page = client.get(f"{job['url']}/outputs/a/b.html")
    assert (page.text, page.headers["content-type"]) == ("<script>\n", "application/octet-stream")
    for path in ("link", "%2e%2e/log", "a"):
        assert client.get(f"{job['url']}/outputs/{path}").status_code == 404
    (file := tmp_path / "receipt.json").write_text(client.get(f"{job['url']}/receipt").text)
    assert (
        f"{payer.address} paid {shop.peer['payout_address']} 0.033333 USDC"
        in shop.ctl("verify", file).stdout.decode()
    )
    file.write_text(file.read_text().replace('"cost":33333', '"cost":1'))
    assert "cost differs" in shop.ctl("verify", file, code=1).stderr
    assert requests.delete(shop.url + job["url"]).status_code == 204
    eventually(lambda: client.get(f"{job['url']}/logs").status_code == 404)
    assert client.get(f"{job['url']}/receipt").json()["scheme"] == scheme

    timed_out = client.run("sleep 30", seconds=1, gpu="h100:2")
    assert (timed_out["reason"], timed_out["billed_ms"], timed_out["cost"]) == ("timeout", 1000, 1111)
    if scheme != "exact":
        assert client.scheme.refund(f"{shop.url}/v1/jobs", RefundOptions(amount="1000")).amount == "1000"
        assert client.scheme.refund(f"{shop.url}/v1/jobs").success
    assert spent(shop, payer) == PRICE + 1111
    assert client.run("true")["state"] == "succeeded"  # the same channel, funded again


@each_scheme
def test_the_javascript_client(shop, payer, scheme):
    order = {"command": ["sh", "-c", "echo hi; echo data > $MESH_OUTPUT/out"], "seconds": 60}
    ran = node_client(shop.url, payer, scheme, order)
    assert [(job["state"], job["logs"], job["out"]) for job in ran["jobs"]] == [
        ("succeeded", "hi\n", "data\n")
    ] * 2
    assert spent(shop, payer) == 2 * PRICE


@each_scheme
def test_one_payment_sent_twenty_times_at_once_buys_one_job(shop, payer, client):
    for _ in range(2):  # on a channel, first with a deposit and then without
        payment, before = client.payment_for(ORDER), shop.host.json("earnings")
        with ThreadPoolExecutor(20) as pool:
            answers = list(
                pool.map(
                    lambda h: requests.post(f"{shop.url}/v1/jobs", json=ORDER, headers=h), [payment] * 20
                )
            )
        assert sorted(answer.status_code for answer in answers) == [201] + [402] * 19
        assert requests.post(f"{shop.url}/v1/jobs", json=ORDER, headers=payment).status_code == 402
        after = shop.host.json("earnings")
        assert (after["earned"] - before["earned"], after["leases"] - before["leases"]) == (PRICE, 1)
        assert client.run("true")["state"] == "succeeded"  # it missed that answer, and catches up


@each_scheme
def test_a_lost_answer_and_a_killed_host_cost_nothing(shop, payer, client):
    order = {"command": ["sh", "-c", "sleep 2; echo done"], "seconds": 60}
    headers = client.payment_for(order) | {"Idempotency-Key": os.urandom(16).hex()}

    def post(body=order, **changes):
        return requests.post(f"{shop.url}/v1/jobs", json=body, headers=headers | changes)

    earned = shop.host.json("earnings")["earned"]
    with ThreadPoolExecutor(4) as pool:
        job, *retries = pool.map(lambda _: post().json(), range(4))
    assert {retry["id"] for retry in retries} == {job["id"]}
    assert shop.host.json("earnings", "--by", "job")["lines"][-1]["peers"] == [payer.address]
    assert [post(ORDER).status_code, post(**{"Idempotency-Key": "x" * 16}).status_code] == [402, 402]
    os.kill(pid := shop.host.json("status")["pid"], signal.SIGKILL)
    eventually(lambda: not alive(pid))
    if shop.restarted:
        shop.restarted.wait()
    shop.restarted = shop.host.spawn("run", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    eventually(lambda: shop.host.spawn("status").communicate()[0].startswith(b"network"), 60)
    assert "Send the same request and payment again" in client.get(job["url"]).json()["reason"]
    assert post().status_code == 201
    assert client.get(f"{job['url']}/logs", follow=True).text == "done\n"
    assert shop.host.json("earnings")["earned"] - earned == PRICE


@each_scheme
def test_bad_payments_buy_nothing(shop, payer, client, scheme):
    def post(headers, order=ORDER):
        answer = requests.post(f"{shop.url}/v1/jobs", json=order, headers=headers)
        return answer.status_code, answer.json()["error"]

    good, leases = client.payment_for(ORDER), shop.host.json("earnings")["leases"]
    assert "mismatch" in post(good, ORDER | {"seconds": 3600})[1]
    forged = json.loads(base64.b64decode(good["PAYMENT-SIGNATURE"]))
    forged["payload"].get("voucher", forged["payload"])["signature"] = "0x" + "1b" * 65
    assert "signature" in post({"PAYMENT-SIGNATURE": base64.b64encode(json.dumps(forged).encode())})[1]
    for junk in ("é".encode(), "e30=", base64.b64encode(b"[" * 5000)):
        assert post({"PAYMENT-SIGNATURE": junk})[0] == 422
    assert (
        "insufficient"
        in post(X402Buyer(shop.url, new_account(), scheme, shop.chain.url).payment_for(ORDER))[1]
    )
    shop.chain.top_up((stranger := new_account()).address, 10**9)
    assert post(X402Buyer(shop.url, stranger, scheme, shop.chain.url).payment_for(ORDER)) == (
        503,
        "you are not on its allow list",
    )
    assert (spent(shop, payer), spent(shop, stranger), shop.host.json("earnings")["leases"]) == (0, 0, leases)


def test_orders_that_cannot_be_met_are_refused_before_any_payment(shop):
    for change, status, said in [
        ({"seconds": 10**6}, 422, "at most 86400 seconds"),
        ({"seconds": None}, 422, "seconds"),
        ({"gpu": "a100"}, 422, "no such GPUs"),
        ({"image": "ubuntu"}, 422, "runs no images"),
        ({"dir": str(Path.home())}, 422, "unknown key"),
        ({"env": {"X": "x" * 3 * 2**20}}, 413, "2 MiB"),
    ]:
        answer = requests.post(f"{shop.url}/v1/jobs", json=ORDER | change)
        assert (answer.status_code, said in answer.json()["error"]) == (status, True)
    job = shop.detach("--gpu", "h100:2", "sh", "-c", "echo up; sleep 60")
    shop.first_line(job)
    assert (
        requests.post(f"{shop.url}/v1/jobs", json=ORDER).status_code == 503
    )  # one inventory for both ways to buy
    shop.ctl("cancel", job)
    assert requests.get(f"{shop.url}/v1/jobs/{'0' * 32}").status_code == 404
