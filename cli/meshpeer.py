"""The provider's command."""

import click

from meshpeer.cli import host_money, host_running, host_setup, host_volunteers
from meshpeer.cli.dashboard import dashboard_command
from meshpeer.cli.render import HELP, run_program


@click.group(
    context_settings=HELP,
    commands=[
        *(host_setup.init, host_setup.doctor, host_setup.benchmark),
        *(host_running.run, host_running.status, host_running.drain, host_running.price),
        dashboard_command("meshpeer", "See this host in a browser.", host_running.dashboard_url),
        *(host_money.earnings, host_money.claim, host_volunteers.volunteers),
    ],
)
@click.version_option(package_name="meshpeer")
def meshpeer() -> None:
    """Sell this machine's GPUs on a mesh. Start with `meshpeer init`."""


def main() -> None:
    run_program(meshpeer, "meshpeer")


if __name__ == "__main__":
    main()
