"""make bench-dashboard: the page in Chromium, with a long history, a large market and a long log."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from ballast import add_hosts
from browser import chromium
from figures import HEADER, limit_row
from support import Buyer

from meshpeer.cli.render import table
from meshpeer.sdk import Mesh

HOSTS, JOBS, LINES = 1000, int(os.environ.get("JOBS", 10_000)), 10**6
TICKER = "import time\ntime.sleep(3)\nfor _ in range(100): print(time.time(), flush=True); time.sleep(0.1)"
# Each resolves in the frame that draws the change.
DRAWN = """text => new Promise(done => {
    const look = () => document.querySelector("main:has(tbody tr)")?.textContent.includes(text)
        ? requestAnimationFrame(() => done(performance.now())) : requestAnimationFrame(look);
    look();
})"""
DELAYS = """() => new Promise(done => {
    const delays = new Map();
    new MutationObserver(() => requestAnimationFrame(() => {
        for (const {textContent: line} of document.querySelectorAll(".log div div"))
            if (+line && !delays.has(line)) delays.set(line, Date.now() - 1000 * line);
        if (delays.size === 100) done([...delays.values()]);
    })).observe(document.body, {subtree: true, childList: true, characterData: true});
})"""
STALLS = """last => new Promise(done => {
    let [before, longest] = [performance.now(), 0];
    setInterval(() => {
        [longest, before] = [Math.max(longest, performance.now() - before), performance.now()];
        if (document.querySelector(".log")?.textContent.includes(last)) done([longest, before]);
    }, 5);
})"""


def visit(browser, url, place):
    """With an empty cache."""
    origin, _, token = url.partition("/#token=")
    page = browser.new_context().new_page()
    page.add_init_script(f"localStorage['meshpeer-token'] = '{token}'")
    page.goto(f"{origin}/#/{place}", wait_until="commit")
    return page


def measure(browser, url, place, script, argument=None):
    page = visit(browser, url, place)
    with closing(page.context):
        page.wait_for_selector("body", state="attached")
        return page.evaluate(script, argument)


def logs(browser, mesh):
    url, job = mesh.dashboard(), mesh.submit(["python", "-c", TICKER])
    delays = sorted(measure(browser, url, f"jobs/{job.id}", DELAYS))
    yield limit_row("a log line is drawn, median of 100", delays[50], "ms", 200)
    yield limit_row("the slowest", delays[-1], "ms", 200)
    script = f"for n in range({LINES}): print(f'step {{n + 1:07}}  loss 0.123456  lr 3.0e-04  ' + 'x' * 40)"
    for name, job in (
        ("as it is printed", lambda: mesh.submit(["python", "-c", script])),
        ("afterwards", lambda: mesh.run(["python", "-c", script])),
    ):
        stall_ms, whole_ms = measure(browser, url, f"jobs/{job().id}", STALLS, f"step {LINES}")
        yield limit_row(
            f"a million lines {name}, all there in {whole_ms / 1000:.1f} s: longest stall",
            stall_ms,
            "ms",
            200,
        )


def first_views(browser, buyer, mesh):
    with ThreadPoolExecutor(4) as pool:
        *_, last = pool.map(lambda n: mesh.run(["echo", str(n)]), range(JOBS))
    mesh.stop_agent()
    add_hosts(buyer, HOSTS + 300)  # the agent hides those that it tries, and cannot reach
    url = mesh.dashboard()
    time.sleep(2)
    count = len(mesh.offers())
    assert count >= HOSTS
    for place, text in (("market", "Median price"), ("jobs", last.id)):
        slowest = max(measure(browser, url, place, DRAWN, text) for _ in range(5))
        yield limit_row(
            f"first view of {place}, {count:,} hosts and {JOBS:,} jobs, slowest of 5", slowest, "ms", 1000
        )


def main():
    with tempfile.TemporaryDirectory(prefix="meshpeer-bench-") as scratch:
        buyer = Buyer(f"{scratch}/home")
        with buyer.devnet(), Mesh(buyer.home) as mesh, chromium() as browser:
            rows = [*logs(browser, mesh), *first_views(browser, buyer, mesh)]
    print(table(HEADER, rows))


if __name__ == "__main__":
    main()
