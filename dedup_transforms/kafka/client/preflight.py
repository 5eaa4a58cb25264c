"""A look at the brokers before a job starts."""

import logging
import socket
from collections.abc import Iterable
from typing import Final

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from dedup_transforms.core.errors import brief
from dedup_transforms.kafka.client.properties import NotOnThisMachine
from dedup_transforms.kafka.client.settings import ClientSettings, quiet_client

TIMEOUT_SECONDS: Final = 10

_LOGGER = logging.getLogger(__name__)


class Preflight:
    """Asks the brokers what a job would otherwise find out late, or wait on for ever.

    If this process can't log in, it warns, `checked` is false, and it is known only that a broker can be
    reached. A broker that can't be used raises ConnectionError, and a missing topic ValueError.
    """

    def __init__(self, settings: ClientSettings) -> None:
        self._servers = settings.bootstrap_servers
        if not any(map(accepts_connections, self._servers.split(","))):
            raise ConnectionError(f"no Kafka broker can be reached at {self._servers}")
        self._refusals: list[KafkaError] = []
        self._admin: AdminClient | None = None
        try:
            own = settings.admin()
            if settings.tokens:
                settings.tokens.fetch(own.get("sasl.oauthbearer.config"))
            self._admin = quiet_client(AdminClient, own | {"error_cb": self._refusals.append})
        except NotOnThisMachine as error:
            _LOGGER.warning("The login and the topics are not checked: %s. The workers must have it.", error)
        self.require([])

    @property
    def checked(self) -> bool:
        return self._admin is not None

    def require(self, topics: Iterable[str], advice: str = "") -> None:
        if self._admin is None:
            return
        try:
            known = self._admin.list_topics(timeout=TIMEOUT_SECONDS).topics
        except KafkaException:
            self._admin.poll(0)
            raise ConnectionError(self._why_no_answer()) from None
        for topic in topics:
            if topic not in known:
                raise ValueError(
                    f"Kafka at {self._servers} has no topic {brief(topic)} that this user may see{advice}"
                )

    def _why_no_answer(self) -> str:
        # librdkafka has one code for all that goes wrong with TLS, so only OpenSSL's words tell.
        words = " ".join(error.str() for error in self._refusals)
        if any(error.code() == KafkaError._AUTHENTICATION for error in self._refusals):
            return f"Kafka at {self._servers} refused the login"
        if "certificate verify failed" in words:
            return (
                f"the certificate of Kafka at {self._servers} is not trusted, or is for another host:"
                " check ssl.ca.location or ssl.truststore.location"
            )
        if any(f"alert {alert}" in words for alert in ("bad certificate", "certificate", "unknown ca")):
            return f"Kafka at {self._servers} wants a client certificate that it trusts"
        return f"{self._servers} does not answer as a Kafka broker: check the port and security.protocol"


def accepts_connections(server: str) -> bool:
    host, _, port = server.strip().rpartition("://")[2].rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise ValueError(f"a bootstrap server must be HOST:PORT, not {brief(server)}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), TIMEOUT_SECONDS).close()
    except OSError:
        return False
    return True
