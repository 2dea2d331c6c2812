"""Other markets' price lists, at their real addresses, by way of a proxy in a namespace with no route out."""

import io
import json
import ssl
import subprocess
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from namespaces import Namespaces

AKASH, BUCKET, VAST = (
    "console-api.akash.network",
    "dstack-gpu-pricing.s3.eu-west-1.amazonaws.com",
    "console.vast.ai",
)
HEADER = "instance_name,location,price,cpu,memory,gpu_count,gpu_name,gpu_memory,spot,disk_size,gpu_vendor"
HEADER += ",flags,cpu_arch"


def akash(*models):
    def listed(model, median, available=3):
        price = median and {
            "currency": "USD",
            "min": 0.5,
            "max": 9,
            "avg": 2,
            "weightedAverage": 2,
            "med": median,
        }
        named = {"vendor": "nvidia", "model": model, "ram": "80Gi", "interface": "SXM5"}
        return named | {"availability": {"total": 8, "available": available}, "price": price}

    return json.dumps(
        {"availability": {"total": 8, "available": 3}, "models": [listed(*m) for m in models]}
    ).encode()


def catalogue(market, *rows):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(f"{market}.csv", "\n".join([HEADER, *rows]))
    return {
        f"{BUCKET}/v3/{market}/version": b"20270101-1",
        f"{BUCKET}/v3/{market}/20270101-1/catalog.zip": data.getvalue(),
    }


def vast(dollars):
    offer = {
        "id": 1,
        "gpu_name": "H100 SXM",
        "num_gpus": 2,
        "gpu_ram": 81559,
        "dph_base": dollars,
        "min_bid": 0.4,
    }
    offer |= {
        "cpu_cores": 64,
        "cpu_cores_effective": 16,
        "cpu_ram": 512_000,
        "disk_space": 100,
        "storage_cost": 0,
    }
    return json.dumps(
        {"offers": [offer | {"geolocation": "Sweden, SE", "rentable": True, "rented": False}]}
    ).encode()


class PriceServers(Namespaces):
    def _build(self):
        self.pages, self.asked, pages = {}, [], self
        key, cert = self.folder / "key", self.folder / "cert"
        names = ",".join(f"DNS:{host}" for host in (AKASH, BUCKET, VAST))
        request = "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"
        subprocess.run(
            [*request, "-addext", f"subjectAltName={names}", "-keyout", key, "-out", cert],
            check=True,
            capture_output=True,
        )
        (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(cert, key)

        class Proxy(BaseHTTPRequestHandler):
            def do_CONNECT(self):
                self.send_response(200)
                self.end_headers()
                with tls.wrap_socket(self.connection.dup(), server_side=True) as inner:
                    Proxy(inner, self.client_address, self.server)

            def do_GET(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                pages.asked.append(address := self.headers["Host"] + self.path)
                if (page := pages.pages.get(address)) is None:
                    return self.send_error(503)
                self.send_response(200)
                self.send_header("Content-Length", str(len(page)))
                self.end_headers()
                return self.wfile.write(page)

            do_POST = do_GET

            def log_message(self, *arguments):
                pass

        self.inside = (namespace := self.namespace()).inside
        with namespace.entered():
            server = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Proxy))
        threading.Thread(target=server.serve_forever).start()
        self.callback(server.shutdown)
        self.env = {"https_proxy": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        self.env |= dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"), str(cert))
