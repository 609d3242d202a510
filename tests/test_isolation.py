"""The tests' own environment leads to no cloud, whatever the developer's holds."""

import os
import subprocess
import sys
from pathlib import Path

# It only builds a client, and sends nothing.
SHOW_CLIENT = """
import tests.conftest, botocore.session, fsspec.config
session = botocore.session.Session()
endpoint = session.create_client("s3").meta.endpoint_url
print(endpoint.rpartition(":")[0], session.get_credentials().access_key)
print(fsspec.config.conf.get("s3"))
"""


def test_the_developers_aws_settings_are_overridden(tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text("[default]\nignore_configured_endpoint_urls = true\n")
    (tmp_path / ".config/fsspec").mkdir(parents=True)
    (tmp_path / ".config/fsspec/own.json").write_text('{"s3": {"key": "own"}}')
    own = {
        "HOME": str(tmp_path),
        "AWS_PROFILE": "own",
        "AWS_ACCESS_KEY_ID": "own",
        "AWS_ENDPOINT_URL_S3": "https://own.invalid",
        "FSSPEC_S3_ENDPOINT_URL": "https://own.invalid",
    }
    inherited = {name: value for name, value in os.environ.items() if "_CONFIG_" not in name}
    shown = subprocess.check_output(
        [sys.executable, "-c", SHOW_CLIENT], env=inherited | own, cwd=Path(__file__).parents[1]
    )
    assert shown.split() == [b"http://127.0.0.1", b"test", b"None"]
