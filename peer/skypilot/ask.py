"""Run by SkyPilot's own Python, by path: what a task would get, or what a machine is. It prints JSON."""

import json
import sys
from typing import Any


def main() -> None:
    answer, sys.stdout = sys.stdout, sys.stderr
    import sky

    if sys.argv[1] == "quote":
        with sky.Dag() as dag:
            sky.Task.from_yaml_config(json.load(sys.stdin))
        resources: Any = sky.get(sky.optimize(dag)).tasks[0].best_resources
    else:
        resources = sky.get(sky.status([sys.argv[2]]))[0]["handle"].launched_resources
    found = {
        "cloud": str(resources.cloud),
        "region": resources.region,
        "instance": resources.instance_type,
        "gpus": ", ".join(f"{name}:{count:g}" for name, count in resources.accelerators.items()),
        "rate": round(resources.get_cost(3600) * 10**6),
    }
    json.dump(found, answer)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
