"""One GPU's answers to a challenge. Blocking; a worker process holds one."""

from collections.abc import Iterator, Sequence

from meshpeer.gpu.proof.merkle import Tree
from meshpeer.gpu.proof.plan import Plan, Product
from meshpeer.gpu.proof.reference import Kernel, Keys, NumpyKernel, round_keys

Opened = tuple[bytes, tuple[bytes, ...]]


def load_kernel(backend: str) -> Kernel:
    if backend == "cuda":
        from meshpeer.gpu.proof.torch_kernel import TorchKernel

        return TorchKernel()
    if backend == "webgpu":
        from meshpeer.gpu.proof.wgpu_kernel import WgpuKernel

        return WgpuKernel()
    return NumpyKernel()


class Prover:
    """Answers a challenge on one GPU. It commits to tree 0 for the work, then to one tree for each sweep."""

    def __init__(self, kernel: Kernel, index: int) -> None:
        self._kernel = kernel
        self._index = index  # among the GPUs of the lease, so that no two do the same work
        self._trees: list[Tree] = []

    def _rounds(self, seed: bytes, product: Product) -> Iterator[Keys]:
        return (round_keys(seed, self._index, round_) for round_ in range(product.rounds))

    def warm(self, plan: Plan) -> None:
        """Compile the kernel for the plan's shapes, before the timed steps begin."""
        self.multiply(plan.work._replace(rounds=1), bytes(32))

    def multiply(self, product: Product, seed: bytes) -> bytes:
        self._trees = [Tree(self._kernel.multiply(product, self._rounds(seed, product)))]
        return self._trees[0].root

    def fill(self, product: Product, seed: bytes) -> None:
        self._kernel.fill(product, self._rounds(seed, product))

    def sweep(self, key: int) -> bytes:
        self._trees.append(Tree(self._kernel.sweep(key)))
        return self._trees[-1].root

    def open(self, leaves: Sequence[tuple[int, int]]) -> list[Opened]:
        return [self._trees[tree].open(leaf) for tree, leaf in leaves]
