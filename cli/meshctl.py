"""The buyer's command. Its modules import the heavy packages only inside the commands that need them."""

import click

from meshpeer.cli import (
    agents,
    channels,
    completion,
    demo,
    jobs,
    networks,
    receipts,
    run,
    shell,
    sweep,
    team,
    wallet,
)
from meshpeer.cli.dashboard import dashboard_command
from meshpeer.cli.render import HELP, run_program
from meshpeer.sdk import Mesh


@click.group(
    context_settings=HELP,
    commands=[
        *(demo.demo, networks.devnet, networks.join, agents.agent, run.run, sweep.sweep),
        *(shell.exec_, completion.completion, team.token, team.hosts),
        dashboard_command(
            "meshctl",
            "See the market, your jobs and your hosts in a browser.",
            lambda port: Mesh().dashboard(port),
        ),
        *(jobs.offers, jobs.ps, jobs.status, jobs.logs, jobs.wait, jobs.fetch, jobs.cancel, jobs.extend),
        *(wallet.wallet, channels.channels, receipts.receipts, receipts.verify),
    ],
)
@click.version_option(package_name="meshpeer")
def meshctl() -> None:
    """Run jobs on other people's GPUs, and pay by the second. Start with `meshctl demo`.

    \b
      meshctl devnet up
      meshctl run --gpu h100 --dir . -- python train.py
    """


def main() -> None:
    run_program(meshctl, "meshctl")


if __name__ == "__main__":
    main()
