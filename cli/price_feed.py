"""Reads one source of outside prices, and prints them as JSON. A node runs this as a separate process."""

import json
import logging
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from urllib.error import HTTPError

from meshpeer.gpu.catalogue import OTHER, identify
from meshpeer.gpu.spec import parse_spec
from meshpeer.market.outside import OutsidePrice, is_plausible
from meshpeer.protocol import limits
from meshpeer.protocol.errors import InputError, MeshError
from meshpeer.protocol.money import USDC, parse_usdc
from meshpeer.sdk.documents import read_text
from meshpeer.sdk.spreadsheets import parse_csv

AKASH = "https://console-api.akash.network/v1/gpu-prices"
ANSWER_BYTES = 16 * limits.MIB
MOST_PRICES = 2000

Row = tuple[str, str, float, int, float]  # the market, the GPU's name, its GiB, the count, dollars a GPU-hour


def _akash() -> Iterator[Row]:
    from urllib.request import Request, urlopen

    with urlopen(Request(AKASH, headers={"User-Agent": "meshpeer"})) as answer:
        models = json.loads(answer.read(ANSWER_BYTES))["models"]
    for model in models:
        if model["price"] and model["availability"]["available"]:
            name = f"{model['model']} {model['interface']}".upper()
            yield "akash", name, float(model["ram"].removesuffix("Gi")), 1, model["price"]["med"]


def _gpuhunt(market: str) -> Iterator[Row]:
    if find_spec("gpuhunt") is None:
        raise MeshError("It needs gpuhunt. Install meshpeer with its `outside` extra.")
    import gpuhunt
    from gpuhunt._internal import catalog, default

    hunter = gpuhunt.Catalog(balance_resources=False, auto_reload=False)
    if market in catalog.OFFLINE_PROVIDERS:
        catalog.OFFLINE_PROVIDERS[:] = [market]  # otherwise it downloads every market's list
        hunter.load()
    for module, name in default.ONLINE_PROVIDER_MODULES:
        if module.endswith(f".{market}"):
            hunter.add_provider(getattr(import_module(module), name).from_env())
    for item in hunter.query(provider=market, min_gpu_count=1, spot=False, allowed_flags=()):
        name = (item.gpu_name or "").replace("NVL", " NVL")
        yield market, name, item.gpu_memory or 0, item.gpu_count, item.price / item.gpu_count


def _file(path: str) -> Iterator[Row]:
    for number, cells in enumerate(parse_csv(read_text(path), {"gpu", "price"}), 1):
        row = {name.casefold(): cell for name, cell in cells.items()}
        if not row.keys() >= {"gpu", "price"}:
            raise InputError("It needs the columns gpu and price.")
        try:
            need = parse_spec(row["gpu"])
            price = parse_usdc(row["price"])
        except InputError as error:
            raise InputError(f"Price {number}: {error}") from None
        if need.family is None or not is_plausible(price):
            raise InputError(f"Price {number} should name a model, at 0.02 to 100 for one GPU-hour.")
        name = f"{need.family} {need.form or ''}".strip().upper()
        yield row.get("market") or "file", name, need.vram_bytes / 10**9, need.count, price / USDC


def _rows(source: str) -> Iterator[Row]:
    if source == "akash":
        return _akash()
    if source.startswith("/"):
        return _file(source)
    return _gpuhunt(source)


def read_prices(source: str) -> list[OutsidePrice]:
    """Return the lowest price for each market, GPU and count."""
    lowest: dict[object, OutsidePrice] = {}
    for market, name, gib, count, dollars in _rows(source):
        gpu = identify(name, int(gib * limits.GIB))
        price = round(dollars * USDC) if 0 < dollars < 10**6 else 0
        if gpu.family != OTHER and is_plausible(price) and count <= limits.GPUS:
            found = OutsidePrice(market=market, gpu=gpu, count=count, price=price)
            if price <= lowest.get((market, gpu, count), found).price:
                lowest[market, gpu, count] = found
    if not 0 < len(lowest) <= MOST_PRICES:
        raise MeshError(
            f"It lists {len(lowest)} prices of GPUs that we know, and 1 to {MOST_PRICES} will do."
        )
    return list(lowest.values())


def describe_failure(error: BaseException) -> str:
    """Say in our own words why a source gave no prices. A library may have wrapped the real cause."""
    cause: BaseException | None = error
    is_network_error = False
    while cause is not None:
        if status := _http_status(cause):
            return f"It answers HTTP {status}."
        if isinstance(cause, OSError) and not isinstance(cause, ValueError):  # not requests' JSON error
            is_network_error = True
        cause = cause.__cause__
    if is_network_error:
        return "It cannot be reached. Check this machine's connection and proxy."
    return "Its prices could not be read. It may need an API key, or its format may have changed."


def _http_status(error: BaseException) -> int | None:
    """Return the status of an HTTP error from urllib or requests, and None for any other error."""
    if isinstance(error, HTTPError):
        return error.code
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None)


def main() -> None:
    logging.disable()
    try:
        print(json.dumps([price.model_dump() for price in read_prices(sys.argv[1])]))
    except MeshError as error:
        sys.exit(str(error))
    except Exception as error:  # a bad answer can raise anything, here or in gpuhunt
        sys.exit(describe_failure(error))


if __name__ == "__main__":
    main()
