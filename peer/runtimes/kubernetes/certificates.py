"""The keys for one pod's TLS. Each end has a self-signed certificate, and trusts only the other's."""

from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import NameOID

from meshpeer.peer.runtimes.kubernetes.tls import IDENTITY, TRUSTED

# The keys are dropped with the pod. Dates would only let a node's wrong clock stop a job.
VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
VALID_UNTIL = datetime(9999, 12, 31, tzinfo=UTC)


def _self_signed(common_name: str) -> tuple[str, str]:
    """Make a private key and its certificate, as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(VALID_FROM)
        .not_valid_after(VALID_UNTIL)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return key_pem.decode(), certificate.public_bytes(Encoding.PEM).decode()


def make_credentials() -> tuple[dict[str, str], dict[str, str]]:
    """Make the provider's files and the pod's files. Each is a dictionary of file names and contents."""
    provider_key, provider_certificate = _self_signed("meshpeer provider")
    pod_key, pod_certificate = _self_signed("meshpeer pod")
    for_provider = {IDENTITY: provider_key + provider_certificate, TRUSTED: pod_certificate}
    for_pod = {IDENTITY: pod_key + pod_certificate, TRUSTED: provider_certificate}
    return for_provider, for_pod
