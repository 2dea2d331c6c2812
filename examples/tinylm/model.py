"""A small language model that predicts the next byte. Nothing in this folder imports meshpeer."""

import argparse
import inspect
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

CONTEXT = 32


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.recur, self.predict = (
            nn.Embedding(256, width),
            nn.GRU(width, width),
            nn.Linear(width, 256),
        )

    def forward(self, tokens, state=None):
        hidden, state = self.recur(self.embed(tokens), state)
        return self.predict(hidden), state

    def loss(self, windows):
        return nn.functional.cross_entropy(self(windows[:-1])[0].flatten(0, 1), windows[1:].flatten())

    def continuation(self, prompt: str, count: int) -> Iterator[str]:
        tokens, state = torch.tensor(list(prompt.encode() or b" "))[:, None], None
        for _ in range(count):
            with torch.no_grad():
                scores, state = self(tokens, state)
            tokens = torch.multinomial(scores[-1, :, :128].softmax(-1), 1)
            yield chr(tokens.item())


def corpus(path: str | None):
    """By default some of Python's own source, which every machine has."""
    return torch.tensor(list(Path(path).read_bytes() if path else inspect.getsource(argparse).encode()))


def batch(text, size: int, seed: int):
    starts = torch.randint(len(text) - CONTEXT, (size,), generator=torch.Generator().manual_seed(seed))
    return text[starts + torch.arange(CONTEXT + 1)[:, None]]
