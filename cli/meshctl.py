"""The buyer's command. Starting is most of a short job's time, so only the named command is loaded."""

import gc
from importlib import import_module

import click

from meshpeer.cli.render import HELP, run_program

HOMES = {
    "buyer.agents": "agent",
    "buyer.channels": "channels",
    "buyer.completion": "completion",
    "dashboard": "dashboard",
    "buyer.demo": "demo",
    "buyer.devnet": "devnet",
    "buyer.hosts": "hosts",
    "buyer.jobs": "ps status logs wait fetch cancel extend",
    "buyer.networks": "join",
    "buyer.offers": "offers",
    "buyer.receipts": "receipts",
    "buyer.run": "run",
    "buyer.secrets": "secret",
    "buyer.shell": "exec",
    "buyer.sweep": "sweep",
    "buyer.team": "token",
    "buyer.verify": "verify",
    "buyer.wallet": "wallet",
}


class Commands(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return sorted(" ".join(HOMES.values()).split())

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        # With a wrong name all are loaded, for click to suggest one.
        for module in [module for module, names in HOMES.items() if name in names.split()] or HOMES:
            for found in vars(import_module(f"meshpeer.cli.{module}")).values():
                if isinstance(found, click.Command) and found.name in HOMES[module].split():
                    self.commands.setdefault(found.name, found)
        return self.commands.get(name)


@click.group(cls=Commands, context_settings=HELP)
@click.version_option(package_name="meshpeer")
def meshctl() -> None:
    """Run jobs on other people's GPUs, and pay by the second. Start with `meshctl demo`.

    \b
      meshctl devnet up
      meshctl run --gpu h100 --dir . -- python train.py
    """


def main() -> None:
    gc.set_threshold(50_000)  # imports make no garbage
    run_program(meshctl, "meshctl")


if __name__ == "__main__":
    main()
