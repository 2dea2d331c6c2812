"""make bench-volunteers: real tabs in Chromium, with software WebGPU."""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from browser import FLAGS, WEBGPU, chromium
from figures import timed
from support import Buyer
from volunteering import WATCHED, close, crowd_at, doubling, lose_device, offered, sleep

from meshpeer.sdk import Mesh

TABS, TABS_A_BROWSER, TRIALS, WATCH_S = int(os.environ.get("TABS", 200)), 50, 1000, 20


def timed_ms(work):
    return 1000 * timed(work)


def dispatch(crowd, mesh, command, options):
    crowd.join()
    offered(mesh, 1)
    jobs = [timed_ms(lambda: mesh.run(command, **options)) for _ in range(51)][1:]
    yield "a whole job by SDK: median; slowest", f"{median(jobs):.1f} ms; {max(jobs):.1f} ms"
    yield "a sweep's trial, on one tab", f"{timed_ms(lambda: sweep(mesh, command, options)) / TRIALS:.1f} ms"


def sweep(mesh, command, options):
    assert mesh.map(command, {"n": range(TRIALS)}, **options).state == "succeeded"


def failover(crowd, mesh, command, options, fault):
    first = crowd.join(script=f"{WATCHED} window.stall = true")
    offered(mesh, 1)
    job = mesh.submit(command, **options)
    first.wait_for_function("() => seen.includes('wgsl')")
    crowd.join()
    yield (
        f"from `{fault.__name__}` until the job has ended",
        f"{timed_ms(lambda: (fault(first), job.wait())):.0f} ms",
    )
    assert job.wait().exit_code == 0


def many(crowd, mesh, command, options, host):
    for number in range(TABS):
        if number % TABS_A_BROWSER == 0:  # so that they do not all share one GPU process
            launch = crowd.browser.browser_type.launch
            crowd.browser = launch(executable_path=shutil.which("chromium"), args=[*FLAGS, *WEBGPU])
            print(f"{number} tabs; {psutil.virtual_memory().available / 1e9:.0f} GB free", file=sys.stderr)
        crowd.join()
    offered(mesh, TABS)
    host.cpu_percent()
    time.sleep(WATCH_S)
    yield f"{TABS} idle tabs: host's CPU; RSS", f"{host.cpu_percent()}%; {host.memory_info().rss // 10**6} MB"
    yield (
        "trials a second, over them",
        f"{TRIALS * 1000 / timed_ms(lambda: sweep(mesh, command, options)):.0f}",
    )
    after = crowd.host.json("volunteers")
    yield "still connected; have worked", f"{after['connected']}; {len(after['accounts'])}"


def main():
    with tempfile.TemporaryDirectory() as folder:
        buyer, work = Buyer(Path(folder, "home")), Path(folder, "work")
        command, options = doubling(work), {"gpu": "webgpu", "dir": work}
        with buyer.devnet("--peers", "1") as net, chromium(*WEBGPU) as browser, Mesh(buyer.home) as mesh:
            faults = [(failover, fault) for fault in (close, sleep, lose_device)]
            for part, *more in ((dispatch,), *faults, (many, psutil.Process(net["peers"][0]["pid"]))):
                with crowd_at(browser, buyer.hosts[0]) as crowd:
                    for work_done, result in part(crowd, mesh, command, options, *more):
                        print(f"{work_done:50}{result}", flush=True)


if __name__ == "__main__":
    main()
