"""Shell completion."""

from contextlib import suppress

import click
from click.shell_completion import CompletionItem, get_completion_class

from meshpeer.protocol.scripts import format_command
from meshpeer.protocol.text import printable
from meshpeer.sdk import Mesh, MeshError


def complete_job(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Complete a job's id. This never starts the agent, because a press of Tab should not wait for that."""
    with suppress(MeshError), Mesh() as mesh:
        jobs = mesh.jobs() if mesh.agent(start=False) else []
        return [
            CompletionItem(job["id"], help=printable(f"{job['state']}: {format_command(job['command']):.50}"))
            for job in jobs
            if job["id"].startswith(typed)
        ]
    return []


def complete_gpu(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from meshpeer.gpu.catalogue import FAMILIES

    return sorted(name for name in (*FAMILIES, "any") if name.startswith(typed.lower()))


def complete_folder(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="dir")]


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the shell's completion script.

    The script completes commands, options, GPU names and job ids.

    \b
      eval "$(meshctl completion bash)"
      meshctl completion fish > ~/.config/fish/completions/meshctl.fish
    """
    completer = get_completion_class(shell)
    assert completer
    print(completer(context.find_root().command, {}, "meshctl", "_MESHCTL_COMPLETE").source())
