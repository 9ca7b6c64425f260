"""Paths in S3, through s3fs. Keys and the endpoint come from where the AWS tools find them."""

import re
from functools import cache
from pathlib import Path
from typing import Any, cast

import s3fs
from botocore.exceptions import BotoCoreError, NoCredentialsError, PartialCredentialsError
from botocore.session import Session
from upath import UPath

from data_pipeline.errors import InputError

ATTEMPTS = 9
"""The attempts at each request. With botocore's growing pauses, these outlast a fault of about half a minute."""
FIRST_ATTEMPTS = 4
"""The attempts at the first request, whose failure more likely means a wrong address."""

MAX_CONNECTIONS = 32


def _settings(attempts: int) -> dict[str, Any]:
    # Other processes write these folders too, so no listing may be remembered.
    retries = {"mode": "standard", "total_max_attempts": attempts}
    client = {"retries": retries, "max_pool_connections": MAX_CONNECTIONS}
    return {"use_listings_cache": False, "default_block_size": 8 << 20, "config_kwargs": client}


def s3_path(name: str) -> Path:
    """The path of `bucket/key`, once the bucket has been reached."""
    if re.match(r"[^/]*[:@]", name):
        raise InputError("an s3:// URL holds a bucket and a path alone. Put keys and the endpoint in AWS_* variables.")
    _reach(name.split("/")[0])
    return cast(Path, UPath(f"s3://{name}".rstrip("/"), **_settings(ATTEMPTS)))


def object_store_options(path: Any) -> dict[str, str]:
    """The path's keys and endpoint, for a library with an S3 client of its own, which would not read a profile."""
    client = path.fs.s3.meta
    keys = Session().get_credentials().get_frozen_credentials()
    configured_region = None if client.region_name == "aws-global" else client.region_name
    options = {
        "aws_access_key_id": keys.access_key,
        "aws_secret_access_key": keys.secret_key,
        "aws_session_token": keys.token,
        "aws_region": _reach(path.path.split("/")[0]) or configured_region,  # such a client follows no redirect
    }
    if not client.endpoint_url.endswith(".amazonaws.com"):
        options |= {"aws_endpoint_url": client.endpoint_url, "aws_allow_http": "true"}
    return {name: value for name, value in options.items() if value}


@cache
def _reach(bucket: str) -> str | None:
    """Make sure that the bucket answers, and return its region if the store tells it."""
    try:
        answer = s3fs.S3FileSystem(**_settings(FIRST_ATTEMPTS)).call_s3("head_bucket", Bucket=bucket)
    except (NoCredentialsError, PartialCredentialsError):
        raise InputError(
            f"there are no credentials for s3://{bucket}. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        ) from None
    except FileNotFoundError:
        raise InputError(f"s3://{bucket}: no such bucket.") from None
    except PermissionError as error:
        # Keys may be good for one folder alone. If they are wrong, the next request says so.
        answer = getattr(error.__cause__, "response", {})
    except (BotoCoreError, OSError, ValueError) as error:
        raise InputError(f"s3://{bucket} cannot be reached: {' '.join(str(error).split())}") from None
    return answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")
