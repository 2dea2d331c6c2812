"""Recognising a credential by a file's name or by its content.

A file that is wrongly taken for one does not reach the host, which breaks the job. So no rule here
matches source code by its name, or text for the mere mention of a key or a password.
"""

import codecs
import re
from functools import cache
from typing import TYPE_CHECKING

from meshpeer.protocol import limits

if TYPE_CHECKING:
    from kingfisher_sdk import Finding, Scanner

SCANNED_BYTES = 64 * limits.KIB  # a larger file is judged by its name alone
SCANNED_NOTEBOOK_BYTES = 16 * limits.MIB  # one plot takes a notebook past the other limit

_FOLDERS = {".ssh", ".aws", ".azure", ".gnupg", ".kube", ".secrets", ".env", ".envs", ".password-store"}
_DATA_SUFFIX = r"\.(json|ya?ml|toml|ini|cfg|conf|properties|txt)"
_STAGE = r"[._-](prod|production|staging|dev|development|test|local)"
_KEY_SUFFIXES = (".pem", ".key", ".p12", ".pfx", ".ppk", ".jks", ".keystore", ".kdbx", ".tfstate")
_FILES = re.compile(
    rf"""
      \.env([._-].*)? | .+\.env({_STAGE})? | \.envrc | \.renviron
    | \.?(hf|wandb|github|openai|api|access|auth)[._-]?(api[._-]?)?(token|key)(\.txt)?
    | [._]netrc | \.pypirc | \.npmrc | \.git-credentials | \.pgpass | pgpass\.conf | \.my\.cnf
    | \.s3cfg | \.boto | \.dockercfg | \.vault-token | rclone\.conf | kubeconfig
    | \.?(credentials|secrets) | \.?(credentials|secrets?)({_STAGE})?{_DATA_SUFFIX}
    | (prod|production|staging|dev|local|my|app|aws|gcp)[._-](credentials|secrets){_DATA_SUFFIX}
    | (kaggle|keys|wallet|application_default_credentials)\.json | client_secret.*\.json | wallet\.dat
    | id_(rsa|dsa|ecdsa|ed25519)(_sk)?
    """,
    re.VERBOSE | re.DOTALL,
)
# These names are ordinary anywhere but in the folder of their tool.
_FILES_BY_FOLDER = {
    ".docker": {"config.json"},
    ".huggingface": {"token", "stored_tokens"},
    "huggingface": {"token", "stored_tokens"},
    "gh": {"hosts.yml"},
    "gcloud": {"credentials.db", "access_tokens.db"},
}
# As in `id_rsa.bak`, `.pgpass~`, `wallet.json.1`, `secrets.old.yaml` and `kaggle (1).json`.
_BACKUP_MARKS = re.compile(r"([._ -](bak|backup|old|orig|save|swp|tmp|copy|\d+)|\ \(\d+\)|~)+(?=\.|$)")
_TEMPLATE = re.compile(r"(^|[._-])(example|sample|template|dist|schema)([._-]|$)")

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_PEM_LABEL = re.compile(rb"-----BEGIN ([A-Z0-9 ]+)-----")
_PUBLIC_LABEL = re.compile(rb".*(CERTIFICATE|CERTIFICATE REQUEST|CRL|PARAMETERS|PUBLIC KEY( BLOCK)?)")
_KEY_FILE_START = re.compile(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY|PuTTY-User-Key-File-")
_KEY_MATERIAL = re.compile(r"[A-Za-z0-9+/]{40}")
# What Kingfisher can miss. Each is a word that is quick to find, and a pattern that confirms it.
_JSON_CREDENTIALS = (
    (b'"private_key"', re.compile(rb'"private_key"\s*:\s*"-----BEGIN ')),  # a service account
    (b'"kdfparams"', re.compile(rb'"ciphertext"\s*:\s*"[0-9a-f]{64}')),  # an Ethereum keystore
    (b'"auths"', re.compile(rb'"auth"\s*:\s*"[\w+/=]{16,}"')),  # a login to a container registry
    (b'"refresh_token"', re.compile(rb'"refresh_token"\s*:\s*"1//[\w-]{40,}"')),  # a login to Google
)

# The same, for any text. Kingfisher's own rule for URLs also matches every example, so ours asks for more.
_WRITTEN_CREDENTIALS = (
    (b"wandb.login", re.compile(rb"""wandb\.login\([^)]{0,200}["'][0-9a-f]{40}\\?["']""")),
    (
        b"://",
        re.compile(
            rb"\b(postgres|mysql|mariadb|mongodb|redis|amqp)[\w+]*://[\w.-]*:"
            rb"(?=[^@\s]*\d)(?=[^@\s]*[a-zA-Z])(?![^@\s]*(?i:pass|secret))[\w%!*+=.-]{12,200}"
            rb"@(?!localhost|127\.|[\w.-]*example)[\w-]+\.\w"
        ),
    ),
)


def scanned_bytes(path: bytes) -> int:
    """The largest size at which a file is judged by its content."""
    return SCANNED_NOTEBOOK_BYTES if path.lower().endswith(b".ipynb") else SCANNED_BYTES


def has_credential_name(path: bytes, *, is_folder: bool) -> bool:
    """Whether a name is one that holds credentials, in any letter case, or is a backup of such a name."""
    folder, _, name = path.decode(errors="replace").lower().rpartition("/")
    name = _BACKUP_MARKS.sub("", name)
    if is_folder:
        return name in _FOLDERS
    if name.endswith(_KEY_SUFFIXES) or name in _FILES_BY_FOLDER.get(folder.rpartition("/")[2], ()):
        return True
    return bool(_FILES.fullmatch(name)) and not _TEMPLATE.search(name)


def is_public_pem(data: bytes) -> bool:
    """Whether data is PEM with only certificates and public keys in it, as a CA bundle is."""
    labels = _PEM_LABEL.findall(data)
    return bool(labels) and all(_PUBLIC_LABEL.fullmatch(label) for label in labels)


def holds_credential(data: bytes) -> bool:
    """Whether a file's content has a private key or a known service's token in it."""
    if b"\0" in data and not data.startswith(_UTF16_MARKS):  # an image or an array, as most of a dataset is
        return False
    if _KEY_FILE_START.match(data):
        return True
    if data.startswith(b"{"):
        for word, pattern in _JSON_CREDENTIALS:
            if word in data and pattern.search(data):
                return True
    if any(word in data and pattern.search(data) for word, pattern in _WRITTEN_CREDENTIALS):
        return True
    return any(map(_is_credible, _scanner().scan(data)))


def _is_credible(finding: "Finding") -> bool:
    """Whether a finding of Kingfisher's is more than an example or a mention."""
    if finding.rule_id.endswith(".generic-credential-uri"):  # most are examples, with a made-up password
        return False
    # This rule matches any code between a key's first and last line.
    if finding.rule_id.endswith(".private-key"):
        return bool(_KEY_MATERIAL.search(finding.secret))
    return finding.visible  # one that is not visible is only a part of another, such as a user name


@cache
def _scanner() -> "Scanner":
    """Load Kingfisher's rules, which a process that uploads nothing never needs. Scanning is offline."""
    from kingfisher_sdk import Rules, Scanner

    return Scanner(Rules(confidence="medium"))
