"""Small, harsh scenarios, each drawn whole from its seed."""

from random import Random

from meshpeer.peer.config.settings import check
from meshpeer.simulations.scenario import Scenario


def draw(seed: int) -> Scenario:
    """Each fault is left out of most scenarios, since all of them at once would hide what each can do."""
    random = Random(f"fuzz/{seed}")

    def some(kinds: dict[str, float], chance: float) -> dict[str, float]:
        return {
            kind: most * random.uniform(0.3, 1) for kind, most in kinds.items() if random.random() < chance
        }

    gpus, providers = random.choice([1, 1, 2]), random.randint(2, 4)
    faults: dict[str, float] = {
        "cuts": 120,
        "crashes": 90,
        "full_disks": 40,
        "rpc_outages": 40,
        "leaving": 25,
    }
    faults |= {"partitions": 120, "one_way_partitions": 120, "chain_stalls": 90, "reorganisations": 180}
    cheat = random.choice(["fake_gpus", "idlers", "overbillers", "no_shows", *[None] * 6])
    pest = random.choice(["non_payers", "squatters", "fake_records", *[None] * 12])
    fields = {
        "providers": {"count": providers, "gpus": f"t4:{gpus}", "price": ["2", "6"]},
        "jobs": {
            "count": random.randint(2, 5),
            "buyers": random.randint(1, 2),
            "length": ["5s", random.choice(["20s", "45s"])],
            "gpus": random.randint(1, gpus),
            "load": random.uniform(0.3, 1.5),
            **some({"checkpointing": 1, "prepaid": 0.8, "short_of_budget": 0.5, "cancelled": 0.5}, 0.45),
        },
        "network": {"regions": random.randint(1, 3), "far": f"{random.randint(20, 200)}ms"},
        "faults": some(faults, 0.35)
        | {"lasting": ["500ms", random.choice(["5s", "30s", "2m"])]}
        | ({"clock_skew": "30m"} if random.random() < 0.2 else {}),
        "dishonest": ({cheat: 1 / providers} if cheat else {})
        | ({pest: 70 if pest == "fake_records" else 1} if pest else {}),
    }
    return check(Scenario, fields)
