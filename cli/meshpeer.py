"""The provider's command."""

import click

from meshpeer.cli.dashboard import dashboard_command
from meshpeer.cli.provider import money, running, service, setup, upkeep, volunteers
from meshpeer.cli.render import HELP, run_program


@click.group(
    context_settings=HELP,
    commands=[
        setup.init,
        setup.doctor,
        setup.benchmark,
        running.run,
        service.install_service,
        running.status,
        running.drain,
        running.price,
        upkeep.leases,
        upkeep.evict,
        upkeep.deny,
        upkeep.reload,
        upkeep.maintenance,
        upkeep.disk,
        upkeep.clean,
        upkeep.history,
        upkeep.retire,
        dashboard_command("meshpeer", "See this host in a browser.", running.dashboard_url),
        money.earnings,
        money.claim,
        volunteers.volunteers,
    ],
)
@click.version_option(package_name="meshpeer")
def meshpeer() -> None:
    """Sell this machine's GPUs on a mesh. Start with `meshpeer init`."""


def main() -> None:
    run_program(meshpeer, "meshpeer")


if __name__ == "__main__":
    main()
