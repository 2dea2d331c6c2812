"""The TOML files that say which network to be on, and what a provider sells."""

import re
import tomllib
from decimal import Decimal
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import tomli_w
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)
from pydantic import ValidationError as Invalid

from meshpeer.gpu.spec import parse_spec
from meshpeer.ledger.eip712 import checksummed
from meshpeer.market.pricing import PriceList
from meshpeer.peer.keys import write_private
from meshpeer.peer.provider.policy import Policy
from meshpeer.protocol.codec import digest
from meshpeer.protocol.errors import InputError
from meshpeer.protocol.identity import is_peer_id
from meshpeer.protocol.images import check_image
from meshpeer.protocol.money import format_usdc, parse_usdc
from meshpeer.protocol.records import Contact
from meshpeer.protocol.signed import Mesh, Token
from meshpeer.protocol.text import did_you_mean, parse_bytes, printable

DEVELOPMENT_CHAINS = (31337, 1337)

_TCP = r"/tcp/(6553[0-5]|655[0-2]\d|65[0-4]\d\d|6[0-4]\d{3}|[1-5]?\d{1,4})"
_IP = r"/ip4/((25[0-5]|2[0-4]\d|1?\d?\d)\.){3}(25[0-5]|2[0-4]\d|1?\d?\d)|/ip6/[0-9a-fA-F:]+"
_HOST = rf"{_IP}|/dns[46]?/[\w.-]+"


def _shaped(pattern: str, example: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{text!r} should look like {example}")
        return text

    return AfterValidator(check)


def _peer(text: str) -> str:
    if not is_peer_id(text.rpartition("/")[2]):
        raise ValueError(f"{text!r} has no whole peer id: 52 characters, starting 12D3KooW")
    return text


def _address(text: str) -> str:
    if not re.fullmatch(r"0x[0-9a-fA-F]{40}", text) or int(text, 16) == 0:
        raise ValueError(f"{text!r} is not an address: 0x and 40 hex digits")
    if text[2:] not in (text[2:].lower(), text[2:].upper(), checksummed(text)[2:]):
        raise ValueError(f"{text!r} fails its checksum, so it has a typo")
    return checksummed(text)


def _usdc(value: object) -> int:
    return parse_usdc(format(value, "f") if isinstance(value, Decimal) else str(value))


Usdc = Annotated[int, PlainValidator(_usdc), PlainSerializer(format_usdc)]
Size = Annotated[
    int, PlainValidator(lambda value: parse_bytes(str(value))), PlainSerializer(lambda n: f"{n / 1000:f}kB")
]
BuyerId = Annotated[str, AfterValidator(_peer)]
EvmAddress = Annotated[str, AfterValidator(_address)]
PeerAddr = Annotated[
    str,
    _shaped(rf"({_HOST}){_TCP}/p2p/\w+", "/ip4/192.0.2.7/tcp/4801/p2p/12D3KooW..."),
    AfterValidator(_peer),
]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class ChainSettings(Settings):
    rpc_url: Annotated[str, _shaped(r"https?://\S+", "http://127.0.0.1:8545")]
    chain_id: int
    genesis: str  # a development chain that starts afresh is another chain, though its id is the same
    token: EvmAddress
    token_name: str
    token_version: str

    @model_validator(mode="after")
    def _is_play_money(self) -> Self:
        if self.chain_id not in DEVELOPMENT_CHAINS:
            raise ValueError(
                f"chain {self.chain_id} is not a development chain; real money is not supported yet"
            )
        return self


class NetworkSettings(Settings):
    name: Annotated[str, _shaped(r"[a-z0-9][a-z0-9-]{0,39}", "my-lab: lower case, digits and dashes")]
    peers: tuple[PeerAddr, ...] = ()
    chain: ChainSettings | None = None

    @property
    def mesh(self) -> Mesh:
        if not (chain := self.chain):
            return Mesh(name=self.name)
        token = Token(
            chain_id=chain.chain_id, address=chain.token, name=chain.token_name, version=chain.token_version
        )
        return Mesh(name=self.name, token=token)

    @property
    def folder_name(self) -> str:
        if not self.chain:
            return self.name
        return f"{self.name}.{digest(f'{self.mesh.id}/{self.chain.genesis}'.encode())[:4].hex()}"

    @property
    def contacts(self) -> list[Contact]:
        return [Contact(peer, (addr,)) for addr, _, peer in (text.partition("/p2p/") for text in self.peers)]


def _gpu_spec(text: str) -> str:
    parse_spec(text)
    return text


class DockerSettings(Settings):
    url: str | None = None  # by default $DOCKER_HOST, or the usual socket
    default_image: Annotated[str, AfterValidator(check_image)] = "python:3.12-slim"
    allow_images: tuple[str, ...] = ("*",)
    deny_images: tuple[str, ...] = ()
    local_images: tuple[str, ...] = ()  # that anyone may run from this engine, with no pull
    private_registries: tuple[str, ...] = ()
    max_image: Size = 50 * 10**9
    image_cache: Size = 200 * 10**9
    ram: Size | None = None  # for all leases together
    disk: Size | None = None
    internet: bool = True
    deny_networks: tuple[Annotated[str, AfterValidator(lambda text: str(IPv4Network(text, False)))], ...] = ()
    dns: tuple[Annotated[str, AfterValidator(lambda text: str(IPv4Address(text)))], ...] = (
        "1.1.1.1",
        "8.8.8.8",
    )


class ProviderSettings(Settings):
    price: Usdc
    prices: dict[Annotated[str, AfterValidator(_gpu_spec)], Usdc] = {}
    min_price: Usdc = 0
    surge_percent: Annotated[int, Field(ge=0, le=1000)] = 0
    payout_address: EvmAddress | None = None
    runtime: Literal["docker", "process"] = "docker"
    allow: tuple[BuyerId, ...] = ()
    deny: tuple[BuyerId, ...] = ()
    file_cache: Size = 100 * 10**9
    listen: tuple[Annotated[str, _shaped(rf"({_IP}){_TCP}", "/ip4/0.0.0.0/tcp/4801")], ...] = Field(
        default=("/ip4/0.0.0.0/tcp/4801",), min_length=1, max_length=8
    )
    announce: tuple[Annotated[str, _shaped(rf"({_HOST}){_TCP}", "/ip4/192.0.2.7/tcp/4801")], ...] = Field(
        default=(), max_length=16
    )
    job_path: str | None = None  # the PATH that jobs get
    metrics_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    simulate: str | None = None
    docker: DockerSettings = DockerSettings()
    network: NetworkSettings

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.charges and not self.network.chain:
            raise ValueError("a price above 0 needs a chain (--rpc); for a free pool set the price to 0")
        if self.network.chain and not self.payout_address:
            raise ValueError("a network with a chain needs a payout_address (--payout)")
        if self.simulate and not self.network.mesh.is_devnet:
            raise ValueError("simulated GPUs are allowed only on the network named devnet")
        return self

    @property
    def charges(self) -> bool:
        return any((self.price, self.min_price, *self.prices.values()))

    @property
    def policy(self) -> Policy:
        by_model = tuple((parse_spec(spec), price) for spec, price in self.prices.items())
        return Policy(
            PriceList(self.price, by_model, self.min_price, self.surge_percent),
            payout=self.payout_address,
            allow=frozenset(self.allow),
            deny=frozenset(self.deny),
            file_cache_bytes=self.file_cache,
        )


S = TypeVar("S", bound=Settings)
_KEYS = [
    key
    for model in (ProviderSettings, DockerSettings, NetworkSettings, ChainSettings)
    for key in model.model_fields
]


def describe(errors: list[Any], keys: list[str]) -> str:
    """Pydantic's first complaint, as a sentence. A misspelt key also shows up as a missing one."""
    error = min(errors, key=lambda error: error["type"] != "extra_forbidden")
    where = ".".join(str(part) for part in error["loc"] if part not in ("body", "[key]"))
    if (
        error["type"] == "extra_forbidden"
        and len(error["loc"]) > 1
        and error["loc"][-1] in ProviderSettings.model_fields
        and error["loc"][0] != "body"
    ):
        return f"{error['loc'][-1]!r} belongs at the top of the file, above the first [section]."
    if error["type"] == "extra_forbidden":
        return printable(f"unknown key {where!r}.{did_you_mean(str(error['loc'][-1]), keys)}")
    message = error["msg"].removeprefix("Value error, ")
    return printable(f"{where:.80}: {message}" if where else message)


def check(model: type[S], fields: dict[str, Any], origin: object = None) -> S:
    try:
        return model.model_validate(fields)
    except Invalid as invalid:
        raise InputError(f"{f'In {origin}, ' if origin else ''}{describe(invalid.errors(), _KEYS)}") from None


def load(model: type[S], path: Path) -> S:
    try:
        return check(model, tomllib.loads(path.read_text("utf-8-sig"), parse_float=Decimal), path)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def save(settings: Settings, path: Path) -> None:
    write_private(path, tomli_w.dumps(settings.model_dump(exclude_none=True, exclude_unset=True)).encode())
