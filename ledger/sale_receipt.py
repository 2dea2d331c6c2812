"""The host's signed receipt for a job that was bought over HTTP, as JSON that anyone can check offline."""

from typing import Any

from meshpeer.ledger.eip712 import checksummed
from meshpeer.protocol.codec import Model, pack, unpack
from meshpeer.protocol.leases import Ending, Sale
from meshpeer.protocol.signed import Mesh, Signed, unseal

FORMAT = "meshpeer-sale/1"
# This set is part of the format. With one more field, every earlier receipt would fail its check.
_ENDING_FIELDS = {"cause", "exit_code", "stdout", "stderr", "outputs", "problem"}

Json = dict[str, Any]


class Evidence(Model):
    mesh: Mesh
    sale: Signed


def make_sale_receipt(mesh: Mesh, sale: Signed) -> Json:
    return derive_sale(pack(Evidence(mesh=mesh, sale=sale)))


def describe_ending(ending: Ending | None) -> Json | None:
    if ending is None:
        return None
    fields = ending.model_dump(include=_ENDING_FIELDS)
    return {key: value.hex() if isinstance(value, bytes) else value for key, value in fields.items()}


def derive_sale(raw: bytes) -> Json:
    """Check the host's signature in the packed evidence, and build the receipt from it."""
    evidence = unpack(Evidence, raw)
    sale = unseal(evidence.mesh, Sale, evidence.sale, evidence.sale.signer)
    return {
        "format": FORMAT,
        "network": evidence.mesh.id,
        "provider": evidence.sale.signer,
        "lease": sale.lease,
        "order": sale.order.hex(),
        "gpu_model": sale.offer.gpu.model,
        "gpu_count": sale.offer.count,
        "simulated": sale.offer.gpu.simulated,
        "price": sale.offer.price,
        "bought_ms": sale.bought_ms,
        "billed_ms": sale.billed_ms,
        "cost": sale.amount,
        "payer": checksummed(sale.payer),
        "receiver": checksummed(sale.receiver),
        "scheme": "batch-settlement" if sale.voucher else "exact",
        "channel": "0x" + sale.voucher.channel.hex() if sale.voucher else None,
        "voucher": sale.voucher.amount if sale.voucher else None,
        "transaction": sale.transaction,
        "ending": describe_ending(sale.ending),
        "evidence": raw.hex(),
    }
