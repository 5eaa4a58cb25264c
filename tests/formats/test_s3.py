"""Inputs in S3, on a server of the test's own."""

import gzip
import io
import os
import subprocess

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer

from dedup_transforms.formats.streams import file_systems
from tests.files.conftest import COMMAND


@pytest.fixture
def put(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    file_systems.cache_clear()  # forgets the options of earlier tests' pipelines
    client = boto3.Session().client("s3")
    client.create_bucket(Bucket="payments")
    yield lambda key, data: client.put_object(Bucket="payments", Key=key, Body=data)
    server.stop()


def test_aws_s_variables_are_enough(put):
    put("day/1.csv.gz", gzip.compress(b"id\np\nq\n"))
    put("day/2.csv.gz", gzip.compress(b"id\nq\nr\n"))
    printed = subprocess.check_output([*COMMAND, "s3://payments/day/*.gz", "--key", "id"])
    assert printed == b"id\np\nq\nr\n"


def test_parquet_under_state_and_names_that_are_not_there(put, dedup, refusal):
    file = io.BytesIO()
    pq.write_table(pa.table({"id": ["p", "q", "p"]}), file)
    for key in ("a.parquet", "b.parquet"):
        put(key, file.getvalue())
    assert dedup("s3://payments/a.parquet --key id --state keys").counts == (2, 1, 0, 0)
    assert dedup("s3://payments/b.parquet --key id --state keys").counts == (0, 3, 0, 0)
    assert "no such file" in refusal("s3://payments/c.parquet --key id")
    assert "no such file" in refusal("s3://refunds/a.parquet --key id")
