"""The `dashboard` command of both programs."""

import os
import sys
from collections.abc import Callable

import click

from meshpeer.cli.render import json_option, report
from meshpeer.sdk import Mesh
from meshpeer.sdk.home import Home


def _open_in_browser(url: str) -> None:
    import webbrowser

    if "#token=web" not in url:
        # This kind of token works for anyone, and any user can list a browser's arguments.
        # So give the browser a private file that redirects to the URL.
        page = Home().path / "dashboard.html"
        page.touch(0o600)
        page.write_text(f'<meta http-equiv="refresh" content="0; url={url}">')
        url = page.as_uri()
    webbrowser.open(url)


def dashboard_command(program: str, about: str, find_url: Callable[[int | None], str]) -> click.Command:
    @click.command(help=f"{about}\n\n\b\n  {program} dashboard\n  {program} dashboard --no-browser --json")
    @click.option("--no-browser", is_flag=True, help="Print the URL, and do not open a browser.")
    @click.option(
        "--port",
        type=click.IntRange(1, 65_535),
        metavar="N",
        help="Serve on this loopback port, now and in future.",
    )
    @json_option
    def dashboard(no_browser: bool, port: int | None, as_json: bool) -> None:
        url = find_url(port)
        report(as_json, {"url": url}, lambda _: url)
        has_screen = sys.platform == "darwin" or os.environ.keys() & {"BROWSER", "DISPLAY", "WAYLAND_DISPLAY"}
        if has_screen and not no_browser:
            _open_in_browser(url)

    return dashboard


dashboard = dashboard_command(
    "meshctl", "See the market, your jobs and your hosts in a browser.", lambda port: Mesh().dashboard(port)
)
