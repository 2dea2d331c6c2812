"""A job, as a SkyPilot task."""

import math
import os
import shlex
from typing import Any

from meshpeer.gpu.catalogue import CARDS, Card, simulate
from meshpeer.market.matching import gpu_miss
from meshpeer.peer.buyer.job.spec import JobSpec
from meshpeer.peer.folders.selection import ENVIRONMENT_MARKERS, ENVIRONMENTS_AND_CACHES
from meshpeer.protocol import limits
from meshpeer.protocol.money import USDC

FOLDER = ".meshpeer"  # in the machine's home
CHANGED = "changed"  # in FOLDER: the paths that the job created or changed in its working directory
LINGER_S = 3600  # how long a machine waits for an absent agent after the job ends; then SkyPilot removes it
COLLECT_S = 180  # the part of the budget's five reserved minutes that is for collecting the outputs
_NAMES = {("a100", 81_920): "A100-80GB", ("v100", 32_768): "V100-32GB"}

# SkyPilot's own log merges and decorates the streams, so they go to files.
# The budget's deadline is read again each second, since the agent may raise it in the file `until`.
SCRIPT = """mesh=~/{folder}
mkdir -p "$mesh/output" "$mesh/checkpoint"
ln -sfn "$PWD" "$mesh/work"
export MESH_OUTPUT="$mesh/output" MESH_CHECKPOINT="$mesh/checkpoint" PYTHONUNBUFFERED=1
{secrets}
budget_left() {{ echo $(($(cat "$mesh/until" 2>/dev/null || echo {until_s}) - $(date +%s))); }}
: >"$mesh/1"; : >"$mesh/2"; : >"$mesh/began"
sleep 0.1  # so that all that the job writes is newer than `began`, by a coarse clock too
began=$(date +%s)
(
  timeout --kill-after={grace_s} {timeout_s} env -- {command} >>"$mesh/1" 2>>"$mesh/2" </dev/null &
  job=$!
  echo $job >"$mesh/job"
  (
    while [ "$(budget_left)" -gt 0 ]; do sleep 1; done
    : >"$mesh/spent"
    kill $job
  ) &
  watchdog=$!
  code=0; wait $job || code=$?
  kill $watchdog 2>/dev/null || true
  why=
  if [ $(($(date +%s) - began)) -ge {timeout_s} ] && [ "$code" -ge 124 ]; then why=timeout; fi
  if [ -e "$mesh/spent" ]; then why=budget; fi
  echo "$code $why" >"$mesh/ended"
) &
echo $! >"$mesh/pid"
wait
lingers_until=$(($(date +%s) + {linger_s}))
while [ "$(budget_left)" -gt -{collect_s} ] && [ "$(date +%s)" -lt $lingers_until ]; do sleep 1; done
"""


def _name(card: Card) -> str:
    return _NAMES.get((card.family, card.vram_mib), card.family.upper())


def resources(spec: JobSpec, most_rate: int) -> dict[str, Any]:
    """Build the task's `resources`. It has no `any_of` if SkyPilot has no name for a suitable GPU.

    One SkyPilot name can cover several cards, so a name is used only if all of them meet the job's needs.
    """
    need = spec.need
    unfit = {_name(card) for card in CARDS if gpu_miss(need, simulate(card))}
    names = [name for name in dict.fromkeys(map(_name, CARDS)) if name not in unfit]
    wanted: dict[str, Any] = {}
    if names:
        wanted["any_of"] = [{"accelerators": f"{name}:{need.count}"} for name in names]
    wanted["autostop"] = {"idle_minutes": 1, "down": True, "wait_for": "jobs"}
    wanted["max_hourly_cost"] = max(most_rate, 1) / USDC
    if spec.image:
        wanted["image_id"] = f"docker:{spec.image}"
    if need.cpus:
        wanted["cpus"] = f"{need.cpus}+"
    if need.ram_bytes:
        wanted["memory"] = f"{math.ceil(need.ram_bytes / limits.GIB)}+"
    if need.disk_bytes:
        wanted["disk_size"] = max(256, math.ceil(need.disk_bytes / limits.GIB) + 64)
    return wanted


def secret_names(spec: JobSpec) -> dict[str, str]:
    """Map an alias to each secret's name.

    Secrets pass through SkyPilot's environment under the aliases, since a name such as PATH would affect it.
    """
    return {f"MESH_SECRET_{number}": name for number, name in enumerate(spec.secrets)}


def script(spec: JobSpec, job: str, until_ms: int) -> str:
    variables = [f"{name}={value}" for name, value in (spec.env | {"MESH_JOB": job}).items()]
    return SCRIPT.format(
        folder=FOLDER,
        secrets="\n".join(
            f'export {name}="${alias}"; unset {alias}' for alias, name in secret_names(spec).items()
        ),
        command=shlex.join([*variables, "sh", "-c", 'exec "$@"', "meshpeer", *spec.command]),
        until_s=until_ms // 1000,
        timeout_s=math.ceil((spec.timeout_ms or limits.DURATION_MS) / 1000),
        grace_s=limits.STOP_GRACE_S,
        linger_s=LINGER_S,
        collect_s=COLLECT_S,
    )


def extension(until_ms: int) -> str:
    """Return a command that moves the budget's deadline. Run it in FOLDER."""
    return f"echo {until_ms // 1000} >until.new && mv until.new until"


def list_changes() -> str:
    """Return a command that writes CHANGED, leaving out environments and caches. Run it in FOLDER."""
    is_named = " -o ".join(
        f"-name {shlex.quote(os.fsdecode(name))}" for name in sorted(ENVIRONMENTS_AND_CACHES)
    )
    has_marker = " || ".join(f'[ -e "$0"/{shlex.quote(os.fsdecode(name))} ]' for name in ENVIRONMENT_MARKERS)
    skipped = rf"-type d \( {is_named} -o -exec sh -c {shlex.quote(has_marker)} {{}} \; \) -prune"
    changed = r'\( -type f -o -type l \) -cnewer "$mesh/began" -print0'
    # find fails if it cannot read some folder, and has then listed the rest.
    return f"mesh=$PWD; (cd work && find . -mindepth 1 {skipped} -o {changed}) >{CHANGED} || true"
