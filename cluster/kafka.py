"""One Kafka broker, with a plain listener and one that asks for a password."""

from __future__ import annotations

import base64
import secrets
import subprocess
import uuid
from pathlib import Path

from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic  # type: ignore[attr-defined]

from cluster.jars import kafka_jars
from cluster.processes import HOST, ClusterError, Process, free_port, is_listening, java, wait_for

_LOGIN = "org.apache.kafka.common.security.plain.PlainLoginModule required"


class Kafka:
    def __init__(self, folder: Path) -> None:
        self._port, sasl_port, controller_port = free_port(), free_port(), free_port()
        self.address = f"{HOST}:{self._port}"
        self.sasl_address = f"{HOST}:{sasl_port}"
        self.password = secrets.token_hex(12)
        self.sasl_config = folder / "client.properties"
        self.sasl_config.write_text(
            "security.protocol=SASL_PLAINTEXT\n"
            "sasl.mechanism=PLAIN\n"
            f'sasl.jaas.config={_LOGIN} \\\n    username="dedup" password="{self.password}";\n'
        )
        listeners = f"PLAIN://{self.address},SASL://{self.sasl_address}"
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{HOST}:{controller_port}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"{listeners},CONTROLLER://{HOST}:{controller_port}",
            "advertised.listeners": listeners,
            "inter.broker.listener.name": "PLAIN",
            "listener.security.protocol.map": "PLAIN:PLAINTEXT,SASL:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT",
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl.plain.sasl.jaas.config": f'{_LOGIN} user_dedup="{self.password}";',
            "log.dirs": folder / "kafka-data",
            "log.retention.ms": -1,
            "log.cleaner.dedupe.buffer.size": 4 << 20,
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
        }
        config = folder / "kafka.properties"
        config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))

        command = java(kafka_jars(), "512m")
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        formatted = subprocess.run(
            [*command, "kafka.tools.StorageTool", "format", f"--cluster-id={cluster_id}", "-c", config],
            capture_output=True,
            text=True,
        )
        if formatted.returncode:
            raise ClusterError(f"Kafka could not format its folder:\n{formatted.stdout}{formatted.stderr}")
        self._process = Process([*command, "kafka.Kafka", config], folder / "kafka.log")

    def wait_until_ready(self) -> None:
        self._process.wait_for("Kafka listened", lambda: is_listening(self._port))

    def create_topics(self, partitions: dict[str, int], config: dict[str, str] | None = None) -> None:
        admin = AdminClient({"bootstrap.servers": self.address})
        topics = [NewTopic(name, count, config=config or {}) for name, count in partitions.items()]
        for created in admin.create_topics(topics).values():
            created.result(60)
        wait_for("the new topics", lambda: partitions.keys() <= admin.list_topics(timeout=30).topics.keys())

    def grow_topic(self, name: str, partitions: int) -> None:
        admin = AdminClient({"bootstrap.servers": self.address})
        admin.create_partitions([NewPartitions(name, partitions)])[name].result(60)

    def stop(self) -> None:
        self._process.stop()
