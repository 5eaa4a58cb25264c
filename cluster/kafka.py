"""A Kafka cluster of one broker or several, with a listener for each way of connecting."""

from __future__ import annotations

import base64
import secrets
import signal
import struct
import subprocess
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from confluent_kafka import TopicPartition
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ConfigSource,
    NewPartitions,
    NewTopic,
)

from cluster.jars import kafka_jars
from cluster.processes import HOST, ClusterError, Process, free_port, java, program, wait_for

_PLAIN_LOGIN = "org.apache.kafka.common.security.plain.PlainLoginModule required"
_SCRAM_LOGIN = "org.apache.kafka.common.security.scram.ScramLoginModule required"
_OAUTH_LOGIN = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required"
_SCRAM = ("SCRAM-SHA-256", "SCRAM-SHA-512")
_PROTOCOLS = {
    "PLAIN": "PLAINTEXT",
    "SASL": "SASL_PLAINTEXT",
    "TLS": "SSL",
    "MUTUAL": "SSL",
    "SASLTLS": "SASL_SSL",
    "CONTROLLER": "PLAINTEXT",
}


class Identity(NamedTuple):
    """PEM files: a self-signed certificate for the loopback address, its key, and the two in one."""

    certificate: Path
    key: Path
    key_store: Path


def new_identity(folder: Path, name: str) -> Identity:
    made = Identity(*(folder / f"{name}-{part}.pem" for part in Identity._fields))
    request = ["req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=IP:{HOST}"]
    _run([program("openssl"), *request, *names, "-keyout", made.key, "-out", made.certificate])
    made.key_store.write_text(made.key.read_text() + made.certificate.read_text())
    return made


def _run(command: Sequence[str | Path]) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ClusterError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")


class Node:
    """One broker, which is a controller too."""

    def __init__(self, folder: Path, number: int) -> None:
        self.number = number
        self.addresses = {listener: f"{HOST}:{free_port()}" for listener in _PROTOCOLS}
        self._data = folder / f"kafka-{number}"
        self._starts = 0

    def format(self, shared: dict[str, object], options: Sequence[str]) -> None:
        listeners = ",".join(f"{name}://{address}" for name, address in self.addresses.items())
        settings = {"node.id": self.number, "listeners": listeners, "log.dirs": self._data, **shared}
        config = self._data.with_suffix(".properties")
        config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        jvm = java(kafka_jars(), "512m")
        _run([*jvm, "kafka.tools.StorageTool", "format", "-c", config, *options])
        self._command: Sequence[str | Path] = [*jvm, "kafka.Kafka", config]

    def launch(self) -> None:
        self.process = Process(self._command, self._data.with_suffix(".log"))
        self._starts += 1

    def wait_until_ready(self) -> None:
        self.process.wait_for(
            "Kafka started", lambda: self.process.output().count("Kafka Server started") >= self._starts
        )

    def start(self) -> None:
        self.launch()
        self.wait_until_ready()

    def stop(self, how: signal.Signals = signal.SIGKILL) -> None:
        self.process.stop(how)

    def segment(self, topic: str, partition: int) -> Path:
        (only,) = self._data.glob(f"{topic}-{partition}/*.log")
        return only

    def cut_log(self, topic: str, partition: int, offset: int) -> None:
        """Of a killed broker: loses the batches from this offset on, as a power cut would."""
        segment, at = self.segment(topic, partition), 0
        log = segment.read_bytes()
        while (header := struct.unpack_from(">qi", log, at))[0] < offset:
            at += 12 + header[1]
        segment.write_bytes(log[:at])


class Kafka:
    """Starts when it is made. With several brokers, every topic is on all, and a write needs most of them.

    The user `dedup` logs in with `password`, by PLAIN or SCRAM, or with an unsigned token, and may do
    everything. `limited` logs in likewise by PLAIN, and may do only what an ACL allows.
    """

    def __init__(self, folder: Path, brokers: int = 1) -> None:
        self.nodes = [Node(folder, number) for number in range(brokers)]
        self.address = self._addresses("PLAIN")
        self.sasl_address = self._addresses("SASL")
        self.tls_address = self._addresses("TLS")
        self.mutual_tls_address = self._addresses("MUTUAL")
        self.sasl_tls_address = self._addresses("SASLTLS")
        self.identity = new_identity(folder, "broker")
        self.client_identity = new_identity(folder, "client")
        self.password = secrets.token_hex(12)
        self.sasl_config = folder / "client.properties"
        self.sasl_config.write_text(
            "security.protocol=SASL_PLAINTEXT\n"
            "sasl.mechanism=PLAIN\n"
            f'sasl.jaas.config={_PLAIN_LOGIN} \\\n    username="dedup" password="{self.password}";\n'
        )
        voters = (f"{node.number}@{node.addresses['CONTROLLER']}" for node in self.nodes)
        settings = {
            "process.roles": "broker,controller",
            "controller.quorum.voters": ",".join(voters),
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "PLAIN",
            "listener.security.protocol.map": ",".join(map(":".join, _PROTOCOLS.items())),
            "log.retention.ms": -1,
            "log.cleaner.dedupe.buffer.size": 4 << 20,
            "auto.create.topics.enable": "false",
            "create.topic.policy.class.name": "ManagedPolicy",
            "default.replication.factor": brokers,
            "min.insync.replicas": brokers // 2 + 1,
            "offsets.topic.replication.factor": brokers,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": brokers,
            "transaction.state.log.min.isr": brokers // 2 + 1,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "transaction.state.log.num.partitions": 1,
            "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1000,
            **self._security(),
        }
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        users = [f"--add-scram={mechanism}=[name=dedup,password={self.password}]" for mechanism in _SCRAM]
        kafka_jars()
        with ThreadPoolExecutor() as pool:
            list(
                pool.map(
                    lambda node: node.format(settings, [f"--cluster-id={cluster_id}", *users]), self.nodes
                )
            )
        for node in self.nodes:
            node.launch()

    def _addresses(self, listener: str) -> str:
        return ",".join(node.addresses[listener] for node in self.nodes)

    def _security(self) -> dict[str, object]:
        logins = {
            "PLAIN": f'{_PLAIN_LOGIN} user_dedup="{self.password}" user_limited="{self.password}"',
            "OAUTHBEARER": f'{_OAUTH_LOGIN} unsecuredLoginStringClaim_sub="dedup"',
            **dict.fromkeys(_SCRAM, _SCRAM_LOGIN),
        }
        settings: dict[str, object] = {
            "sasl.enabled.mechanisms": ",".join(logins),
            "listener.name.sasl.oauthbearer.connections.max.reauth.ms": 3_600_000,  # so that tokens expire
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.identity.key_store,
            "listener.name.mutual.ssl.client.auth": "required",
            "listener.name.mutual.ssl.truststore.type": "PEM",
            "listener.name.mutual.ssl.truststore.location": self.client_identity.certificate,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:dedup;User:CN=client",
        }
        for listener in ("sasl", "sasltls"):
            for mechanism, login in logins.items():
                settings[f"listener.name.{listener}.{mechanism.lower()}.sasl.jaas.config"] = f"{login};"
        return settings

    def wait_until_ready(self) -> None:
        for node in self.nodes:
            node.wait_until_ready()

    def kill(self) -> None:
        for node in self.nodes:
            node.stop()

    stop = kill

    def start(self) -> None:
        """Starts the killed brokers again, on the same ports and data, and waits until they are ready."""
        for node in self.nodes:
            if node.process.exit_code is not None:
                node.launch()
        self.wait_until_ready()

    def admin(self) -> AdminClient:
        return AdminClient({"bootstrap.servers": self.address})

    def create_topics(self, partitions: dict[str, int], config: dict[str, str] | None = None) -> None:
        admin = self.admin()
        topics = [NewTopic(name, count, -1, config=config or {}) for name, count in partitions.items()]
        for created in admin.create_topics(topics).values():
            created.result(60)
        wait_for("the new topics", lambda: partitions.keys() <= admin.list_topics(timeout=30).topics.keys())

    def configure(self, topic: str, config: dict[str, str]) -> None:
        entries = [ConfigEntry(*item, incremental_operation=AlterConfigOpType.SET) for item in config.items()]
        admin, resource = self.admin(), ConfigResource("topic", topic, incremental_configs=entries)
        admin.incremental_alter_configs([resource])[resource].result(60)
        wait_for("the new settings", lambda: config.items() <= self.own_config(topic).items())

    def own_config(self, topic: str) -> dict[str, str]:
        """The settings that were given to the topic itself."""
        admin, resource = self.admin(), ConfigResource("topic", topic)
        entries = admin.describe_configs([resource])[resource].result(60).values()
        return {
            own.name: own.value for own in entries if own.source == ConfigSource.DYNAMIC_TOPIC_CONFIG.value
        }

    def grow_topic(self, name: str, partitions: int) -> None:
        admin = self.admin()
        admin.create_partitions([NewPartitions(name, partitions)])[name].result(60)

    def delete_topic(self, name: str) -> None:
        admin = self.admin()
        admin.delete_topics([name])[name].result(60)
        wait_for("the topic to go", lambda: name not in admin.list_topics(timeout=30).topics)

    def delete_records(self, topic: str, partition: int, before_offset: int) -> None:
        """Does what retention would."""
        admin = self.admin()
        (deleted,) = admin.delete_records([TopicPartition(topic, partition, before_offset)]).values()
        deleted.result(60)
