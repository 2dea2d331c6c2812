"""On a real card. It needs no libp2p, chain or Docker: see docs/proof-of-gpu.md."""

import os

import pytest
import trio
from gpu_contract import check_backend

from meshpeer.gpu.detect import detect
from meshpeer.gpu.proof.benchmark import measure
from meshpeer.gpu.proof.challenge import examine
from meshpeer.gpu.proof.plan import Product, implausible, plan_for
from meshpeer.gpu.proof.prover import load_kernel
from meshpeer.gpu.proof.prover_group import ProverGroup
from meshpeer.gpu.proof.reference import NumpyKernel, round_keys
from meshpeer.gpu.proof.workers import backend_for, open_workers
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


@pytest.fixture(scope="module")
def measured(gpus):
    return trio.run(measure, gpus.devices[:1], backend_for(gpus.devices[0]))


async def challenge(card, claim):
    """In a new process, as on a buyer's lease."""
    async with open_workers([card], claim.backend) as workers:
        team = ProverGroup(workers, plan_for(card.kind, claim))
        await team.warm()
        return await examine(team, team.plan, 1, claim.ops_per_s, os.urandom, trio.to_thread.run_sync)


@pytest.mark.timeout(900)
def test_the_card_passes_the_whole_challenge_and_is_left_empty(gpus, measured):
    card, (benchmark, verdict) = gpus.devices[0], measured
    print(benchmark, verdict)
    assert implausible(card.kind, benchmark) is None
    assert not trio.run(gpus.survey, [card])[0].occupied


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("times", "passes"), [(1.25, True), (2, False)])
def test_the_card_has_a_margin_but_cannot_claim_twice_its_speed(gpus, measured, times, passes):
    claim = measured[0].model_copy(update={"ops_per_s": int(times * measured[0].ops_per_s)})
    verdict = trio.run(challenge, gpus.devices[0], claim)
    print(verdict)
    assert verdict.wrong is None
    assert verdict.slow is None if passes else "of the speed" in verdict.slow


@pytest.mark.timeout(900)
def test_the_card_gives_numpys_bits(gpus):
    product, answers = Product(512, 16_384, 2), []
    rounds = [round_keys(bytes(32), 0, number) for number in range(product.rounds)]
    for kernel in (load_kernel(backend_for(gpus.devices[0])), NumpyKernel()):
        kernel.fill(product, rounds)
        answers.append((kernel.multiply(product, rounds), kernel.sweep(0xFFFFFFFE)))
    assert answers[0] == answers[1]
