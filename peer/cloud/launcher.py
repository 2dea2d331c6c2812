"""Prices or launches a SkyPilot task, and copies none of the user's credentials to the machine.

`sky launch` copies the credentials of every cloud that it finds, and of storage such as R2 and Hugging Face.
Its setting `remote_identity: NO_UPLOAD` exists for only nine clouds. So this script calls the function that
SkyPilot's local server would call, with the list of those files emptied. That server reads the same database,
so `sky status` and `sky down` work as usual.

It is run by path with SkyPilot's own Python, and imports nothing of ours. Its arguments are a task's JSON
file and then, to launch, the machine's name. It takes the values of secrets from its environment.
"""

import json
import os
import sys
from importlib import import_module
from typing import Any
from unittest import mock

# These clouds give a machine an identity of its own, with which it removes itself. On other clouds SkyPilot
# uses the user's key for that, so a machine without the key would be billed while the agent is away.
SELF_REMOVING = "aws", "gcp", "kubernetes", "slurm", "ssh"
LAUNCHED = "meshpeer: the job is launched"
REFUSED = "meshpeer: refused: "


def _usable_clouds() -> list[str]:
    if not import_module("sky.server.common").is_api_server_local():
        sys.exit(f"{REFUSED}a remote SkyPilot server would copy its credentials to the machine")
    compute = import_module("sky.clouds.cloud").CloudCapability.COMPUTE
    enabled = import_module("sky.check").get_cached_enabled_clouds_or_refresh(compute)
    enabled_names = (cloud.canonical_name() for cloud in enabled)
    usable = [name for name in enabled_names if name in SELF_REMOVING]
    if not usable:
        sys.exit(
            f"{REFUSED}SkyPilot has none of {', '.join(SELF_REMOVING)} set up, "
            "and a machine on any other cloud would need your credentials to remove itself"
        )
    return usable


def _read_task(path: str) -> Any:
    with open(path) as file:
        described = json.load(file)
    resources = described["resources"]
    clouds = _usable_clouds()
    resources["any_of"] = [choice | {"infra": cloud} for choice in resources["any_of"] for cloud in clouds]
    described["secrets"] = {name: os.environ.pop(name) for name in described.get("secrets", ())}
    return import_module("sky").Task.from_yaml_config(described)


def main() -> None:
    del sys.path[0]  # this folder, whose modules could hide SkyPilot's imports
    path, *names = sys.argv[1:]
    task = _read_task(path)
    launch = import_module("sky.execution").launch
    with mock.patch("sky.check.get_cloud_credential_file_mounts", return_value={}) as list_credentials:
        if names:
            launch(task, cluster_name=names[0])
            print(LAUNCHED)
            return
        launch(task, dryrun=True)
        if not list_credentials.called:  # every launch follows a dry run
            sys.exit(f"{REFUSED}this version of SkyPilot cannot be kept from copying your credentials")


if __name__ == "__main__":
    main()
