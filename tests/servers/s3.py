"""An S3 server that checks keys, behind a proxy that can be told to fail."""

import json
import socket
import socketserver
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory
from threading import Thread

from tests.processes import running, wait_until
from tests.servers.network import free_ports

KEY, SECRET, BUCKET = "T2GTESTKEY", "t2g-test-secret", "bucket"


def find_weed():
    return which("weed") or which("weed", path=Path(sys.prefix) / "seaweedfs/bin")


class Proxy(socketserver.ThreadingTCPServer):
    """`faults` says for each coming request whether to fail it: 'busy' answers 503, and 'drop' hangs up."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.faults, self.requests = port, iter(()), []
        self.delay = 0.0
        """Seconds added to each request."""
        self.held, self.most_held = [], 0
        self.answered_bytes = []

    def finish_request(self, client, address):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as server:
            Thread(target=self._answer, args=[server, client], daemon=True).start()
            while data := client.recv(1 << 16):
                if data.startswith((b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")):
                    self.requests.append(data.split(b" HTTP/")[0].decode())
                    if fault := next(self.faults, None):
                        client.sendall(b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\n\r\n" * (fault == "busy"))
                        return
                    self._hold()
                server.sendall(data)

    def _hold(self):
        self.held.append(None)
        self.most_held = max(self.most_held, len(self.held))
        time.sleep(self.delay)
        self.held.pop()

    def _answer(self, server, client):
        with suppress(OSError):
            while data := server.recv(1 << 16):
                self.answered_bytes.append(len(data))
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)


@contextmanager
def s3_server(monkeypatch):
    with TemporaryDirectory(prefix="s3") as name:
        folder, ports = Path(name), free_ports(8)
        user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        parts = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        command = [find_weed(), "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += [f"-dir={folder}", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-volume.max=50"]
        command += ["-master.volumeSizeLimitMB=64", *(f"-{x}={port}" for x, port in zip(parts, ports, strict=True))]
        with running(command, folder / "log", cwd=folder, patience=0), Proxy(ports[0]) as proxy:
            Thread(target=proxy.serve_forever, daemon=True).start()
            variables = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "DEFAULT_REGION": "us-east-1"}
            variables |= dict.fromkeys(["CONFIG_FILE", "SHARED_CREDENTIALS_FILE"], str(folder / "none"))
            variables |= dict.fromkeys(
                ["ENDPOINT_URL", "ENDPOINT_URL_S3"], f"http://127.0.0.1:{proxy.server_address[1]}"
            )
            for variable, value in (variables | {"EC2_METADATA_DISABLED": "true"}).items():
                monkeypatch.setenv(f"AWS_{variable}", value)
            for variable in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
                monkeypatch.delenv(variable, raising=False)
            wait_until(lambda: _listens(ports[0]), 90)
            import s3fs

            s3fs.S3FileSystem(skip_instance_cache=True).mkdir(BUCKET)
            try:
                yield proxy
            finally:
                proxy.shutdown()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
