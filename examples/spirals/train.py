"""Train a small neural network to tell two interleaved spirals apart. It needs only Python.

meshctl run --dir examples/spirals --out results -- python train.py
"""

import json
import math
import os
import random
import sys
from operator import mul
from pathlib import Path

HIDDEN = 32

Point = tuple[float, float, int]


def spirals(count: int, rng: random.Random) -> list[Point]:
    points = []
    for index in range(count):
        arm, radius = index % 2, rng.uniform(0.3, 3)
        angle = 2.4 * radius + math.pi * arm + rng.gauss(0, 0.2)
        points.append((radius * math.cos(angle), radius * math.sin(angle), arm))
    return points


class Network:
    """One hidden layer of tanh units, and a logistic output."""

    def __init__(self, rng: random.Random) -> None:
        self.units = [[rng.gauss(0, 1), rng.gauss(0, 1), rng.gauss(0, 2)] for _ in range(HIDDEN)]
        self.weights = [rng.gauss(0, 0.1) for _ in range(HIDDEN)]

    def forward(self, x: float, y: float) -> tuple[list[float], float]:
        hidden = [math.tanh(a * x + b * y + bias) for a, b, bias in self.units]
        return hidden, 0.5 + 0.5 * math.tanh(sum(map(mul, hidden, self.weights)) / 2)

    def learn(self, point: Point, rate: float) -> float:
        """One step of gradient descent. Returns the loss before it."""
        x, y, arm = point
        hidden, chance = self.forward(x, y)
        step = rate * (chance - arm)
        for index, (unit, output) in enumerate(zip(self.units, hidden, strict=True)):
            back = step * self.weights[index] * (1 - output * output)
            unit[:] = unit[0] - back * x, unit[1] - back * y, unit[2] - back
            self.weights[index] -= step * output
        return -math.log(max(chance if arm else 1 - chance, 1e-12))

    def accuracy(self, points: list[Point]) -> float:
        return sum(round(self.forward(x, y)[1]) == arm for x, y, arm in points) / len(points)


def main(epochs: int) -> None:
    rng = random.Random(0)
    train, held_out, network = spirals(8000, rng), spirals(1000, rng), Network(rng)
    print(f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '')}")
    for epoch in range(1, epochs + 1):
        rng.shuffle(train)
        loss = sum(network.learn(point, 0.004) for point in train) / len(train)
        print(
            f"epoch {epoch:2}/{epochs}  loss {loss:.3f}  held-out accuracy {network.accuracy(held_out):.1%}"
        )
    model = {"accuracy": network.accuracy(held_out), **vars(network)}
    Path(os.environ.get("MESH_OUTPUT", "."), "model.json").write_text(json.dumps(model))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 12)
