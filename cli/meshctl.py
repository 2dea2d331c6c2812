"""The buyer's command. Starting is most of a short job's time, so only the named command is loaded."""

import gc
from importlib import import_module

import click

from meshpeer.cli.render import HELP, run_program

HOMES = {
    "agents": "agent",
    "channels": "channels",
    "completion": "completion",
    "dashboard": "dashboard",
    "demo": "demo",
    "devnet": "devnet",
    "hosts": "hosts",
    "jobs": "ps status logs wait fetch cancel extend",
    "networks": "join",
    "offers": "offers",
    "receipts": "receipts",
    "run": "run",
    "secrets": "secret",
    "shell": "exec",
    "sweep": "sweep",
    "team": "token",
    "verify": "verify",
    "wallet": "wallet",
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
