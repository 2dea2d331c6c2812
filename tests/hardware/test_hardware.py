"""On a real card. It needs no libp2p, chain or Docker: see docs/proof-of-gpu.md."""

import pytest
import trio
from gpu_contract import check_backend

from meshpeer.gpu.detect import detect
from meshpeer.gpu.proof.benchmark import measure
from meshpeer.gpu.proof.plan import Product, implausible
from meshpeer.gpu.proof.prover import load_kernel
from meshpeer.gpu.proof.reference import NumpyKernel, round_keys
from meshpeer.gpu.proof.workers import backend_for
from meshpeer.protocol.errors import MeshError

pytestmark = pytest.mark.hardware


@pytest.fixture(scope="module")
def gpus():
    try:
        return detect()
    except MeshError as error:
        pytest.skip(str(error))


def test_the_backend(gpus):
    trio.run(check_backend, gpus)
    print(gpus.driver, gpus.cuda, *gpus.devices, *trio.run(gpus.survey, gpus.devices), sep="\n")


@pytest.mark.timeout(900)
def test_the_card_passes_the_whole_challenge_and_is_left_empty(gpus):
    card = gpus.devices[0]
    benchmark, verdict = trio.run(measure, [card], backend_for(card))
    print(benchmark, verdict)
    assert implausible(card.kind, benchmark) is None
    assert not trio.run(gpus.survey, [card])[0].occupied


@pytest.mark.timeout(900)
def test_the_card_gives_numpys_bits(gpus):
    product, answers = Product(512, 16_384, 2), []
    rounds = [round_keys(bytes(32), 0, number) for number in range(product.rounds)]
    for kernel in (load_kernel(backend_for(gpus.devices[0])), NumpyKernel()):
        kernel.fill(product, rounds)
        answers.append((kernel.multiply(product, rounds), kernel.sweep(0xFFFFFFFE)))
    assert answers[0] == answers[1]
