"""A bucket's region, from a server of the test's own that answers as AWS does."""

import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

CLIENT = """
from data_pipeline.storage.locations import location
from data_pipeline.storage.s3 import object_store_options
print(object_store_options(location("s3://elsewhere/orders"))["aws_region"])
"""
"""A process of its own, since fsspec's one thread stays in the network of the first test that has used it."""


@pytest.mark.parametrize("status", [200, 403])
def test_a_client_that_follows_no_redirect_is_given_the_buckets_own_region(monkeypatch, tmp_path, status):
    class Bucket(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("x-amz-bucket-region", "eu-north-1")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Bucket) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        variables = {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret", "DEFAULT_REGION": "us-east-1"}
        variables |= dict.fromkeys(["CONFIG_FILE", "SHARED_CREDENTIALS_FILE"], str(tmp_path / "none"))
        variables |= dict.fromkeys(["ENDPOINT_URL", "ENDPOINT_URL_S3"], f"http://127.0.0.1:{server.server_port}")
        for name, value in (variables | {"EC2_METADATA_DISABLED": "true"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.delenv("AWS_PROFILE", raising=False)
        try:
            assert subprocess.check_output([sys.executable, "-c", CLIENT], text=True).strip() == "eu-north-1"
        finally:
            server.shutdown()
