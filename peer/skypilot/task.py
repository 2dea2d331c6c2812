"""A job, as a SkyPilot task."""

import math
import shlex
from typing import Any

from meshpeer.gpu.catalogue import CARDS, Card, simulate
from meshpeer.market.matching import gpu_miss
from meshpeer.peer.buyer.spec import JobSpec
from meshpeer.protocol import limits
from meshpeer.protocol.money import USDC

FOLDER = ".meshpeer"  # in the machine's home
LINGER_S = 3600  # for an agent that is away when the job ends; SkyPilot removes a machine that is idle
COLLECT_S = 180  # of the five minutes that the budget keeps back
_NAMES = {("a100", 81_920): "A100-80GB", ("v100", 32_768): "V100-32GB"}

# SkyPilot's own log merges and decorates the streams, so they go to files.
SCRIPT = """mesh=~/{folder}
mkdir -p "$mesh/output" "$mesh/checkpoint"
export MESH_OUTPUT="$mesh/output" MESH_CHECKPOINT="$mesh/checkpoint" PYTHONUNBUFFERED=1
{secrets}
left=$(({until_s} - $(date +%s))) why=budget
if [ "$left" -gt {timeout_s} ]; then left={timeout_s} why=timeout; fi
if [ "$left" -lt 1 ]; then left=1; fi
began=$(date +%s)
: >"$mesh/1"; : >"$mesh/2"
(
  timeout --kill-after={grace_s} "$left" env -- {command} >>"$mesh/1" 2>>"$mesh/2" </dev/null &
  echo $! >"$mesh/job"
  code=0; wait $! || code=$?
  if [ $(($(date +%s) - began)) -lt "$left" ] || [ "$code" -lt 124 ]; then why=; fi
  echo "$code $why" >"$mesh/ended"
) &
echo $! >"$mesh/pid"
wait
left=$(({until_s} + {collect_s} - $(date +%s)))
if [ "$left" -gt 0 ]; then sleep $((left < {linger_s} ? left : {linger_s})); fi
"""


def _name(card: Card) -> str:
    return _NAMES.get((card.family, card.vram_mib), card.family.upper())


def resources(spec: JobSpec, most_rate: int) -> dict[str, Any]:
    """A name stands for all the cards that bear it, so it will do only if each of them would."""
    need = spec.need
    unfit = {_name(card) for card in CARDS if gpu_miss(need, simulate(card))}
    names = [name for name in dict.fromkeys(map(_name, CARDS)) if name not in unfit]
    wanted = {
        "any_of": [{"accelerators": f"{name}:{need.count}"} for name in names],
        "max_hourly_cost": max(most_rate, 1) / USDC,
        "image_id": spec.image and f"docker:{spec.image}",
        "cpus": need.cpus and f"{need.cpus}+",
        "memory": need.ram_bytes and f"{math.ceil(need.ram_bytes / limits.GIB)}+",
        "disk_size": need.disk_bytes and max(256, math.ceil(need.disk_bytes / limits.GIB) + 64),
    }
    return {key: value for key, value in wanted.items() if value}


def secret_names(spec: JobSpec) -> dict[str, str]:
    """What each is called on its way, where a name such as PATH would change SkyPilot itself."""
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
