"""A job that fills only a table has its progress by that table's name."""

import random
from dataclasses import replace

import pytest

from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.protocol.plan import Source, Target
from dedup_transforms.kafka.protocol.table import TableInsert
from dedup_transforms.sql.writer import SqlWriter
from tests.kafka.simulator import Kafka


def name(url, table="payments"):
    return TableInsert(SqlWriter(url, table, "id")).name


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://{}/shop",
        "postgresql://db/{}",
        "postgresql://{}@db",
        "postgresql://me:a#b@{}/shop",
        "postgresql:///shop?host=/sockets/{}",
        "postgresql://db?dbname={}",
        "postgresql://?service={}",
        "postgresql://db/shop?options=-csearch_path%3D{}",
        "sqlite:///shop#{}.db",
    ],
)
def test_two_databases_share_no_progress(url):
    assert name(url.format("eu")) != name(url.format("us"))


def test_nor_do_those_that_the_environment_names(monkeypatch):
    monkeypatch.setenv("PGHOST", "eu")
    first = name("postgresql:///shop")
    monkeypatch.setenv("PGHOST", "us")
    assert first != name("postgresql:///shop")


def test_another_login_keeps_the_progress():
    first = name("postgresql://me:old@db/shop")
    assert first == name("postgres://you:new@db:5432/shop?sslmode=require") != name("postgres://db/shop", "b")


def test_a_table_that_is_gone_is_not_made_anew_unasked(tmp_path):
    kafka = Kafka(random.Random(0), {})
    insert = TableInsert(SqlWriter(f"sqlite:///{tmp_path}/shop.db", "payments", "id"))
    target = Target.of(Source(("in",)), {}, insert)
    insert.check(target, kafka)
    kafka.make_anew(target.progress)
    insert.check(target, kafka)
    (tmp_path / "shop.db").unlink()
    for _ in range(2):
        with pytest.raises(JobError, match=f"'payments' is gone.*delete the topic '{target.progress}'"):
            insert.check(target, kafka)
    insert.check(replace(target, allow_lost_output=True), kafka)
    insert.check(target, kafka)
