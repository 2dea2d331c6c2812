"""The hosts that cannot run a job, for example because of its image. They are not asked to bid again."""

from collections.abc import Collection

WITNESSES = 2  # one host's word, or one wrong local image, must not rule out a whole architecture


class RuledOut:
    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}  # by host
        self._with_wrong_cpu: set[str] = set()

    def add(self, host: str, reason: str) -> None:
        self.reasons[host] = f"not taking the image ({reason})"

    def add_wrong_cpu(self, host: str, reason: str, hosts_with_that_cpu: Collection[str]) -> None:
        self.add(host, reason)
        self._with_wrong_cpu.add(host)
        if len(self._with_wrong_cpu.intersection(hosts_with_that_cpu)) >= WITNESSES:
            for other in hosts_with_that_cpu:
                self.add(other, reason)
