"""The `dashboard` command of both programs."""

import os
import sys
from collections.abc import Callable

import click

from meshpeer.cli.render import json_option, report
from meshpeer.sdk import Mesh
from meshpeer.sdk.home import Home


def _open(url: str) -> None:
    import webbrowser

    if "#token=web" not in url:  # any user can list a browser's arguments, and this token works for anyone
        (page := Home().path / "dashboard.html").touch(0o600)
        page.write_text(f'<meta http-equiv="refresh" content="0; url={url}">')
        url = page.as_uri()
    webbrowser.open(url)


def dashboard_command(program: str, about: str, find_url: Callable[[int | None], str]) -> click.Command:
    @click.command(help=f"{about}\n\n\b\n  {program} dashboard\n  {program} dashboard --no-browser --json")
    @click.option("--no-browser", is_flag=True, help="Only print its URL.")
    @click.option(
        "--port", type=click.IntRange(1, 65_535), metavar="N", help="On loopback. It is remembered."
    )
    @json_option
    def dashboard(no_browser: bool, port: int | None, as_json: bool) -> None:
        report(as_json, {"url": (url := find_url(port))}, lambda _: url)
        has_screen = sys.platform == "darwin" or os.environ.keys() & {"BROWSER", "DISPLAY", "WAYLAND_DISPLAY"}
        if has_screen and not no_browser:
            _open(url)

    return dashboard


dashboard = dashboard_command(
    "meshctl", "See the market, your jobs and your hosts in a browser.", lambda port: Mesh().dashboard(port)
)
