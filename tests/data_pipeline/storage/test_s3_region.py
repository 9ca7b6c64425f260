"""A bucket's region, from a server of the test's own that answers as AWS does."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from s3fs import S3FileSystem

from data_pipeline.storage.locations import location
from data_pipeline.storage.s3 import object_store_options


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
        S3FileSystem.clear_instance_cache()
        try:
            assert object_store_options(location(f"s3://elsewhere-{status}/orders"))["aws_region"] == "eu-north-1"
        finally:
            S3FileSystem.clear_instance_cache()
            server.shutdown()
