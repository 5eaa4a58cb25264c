"""The user's Kafka settings, in librdkafka's words or Java's, for our own clients. Imports no Beam.

Any value may be a secret, so an error names a setting and never shows its value.
"""

import logging
import os
import pkgutil
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Final, NamedTuple, TypeVar

from confluent_kafka import Consumer, KafkaException, Producer

from dedup_transforms.core.errors import brief
from dedup_transforms.kafka.client.properties import (
    REFERENCE,
    NotOnThisMachine,
    check_references,
    read_login,
    resolve,
)
from dedup_transforms.kafka.client.tokens import Tokens, msk_token

Client = TypeVar("Client")

# The reader and the writer set these. A user may give only a value that changes nothing.
_RESERVED: Final[dict[str, tuple[str, ...]]] = {
    "isolation.level": ("read_committed",),
    "check.crcs": ("true",),
    "enable.auto.commit": ("false",),
    "auto.commit.enable": ("false",),
    "enable.auto.offset.store": ("false",),
    "auto.offset.reset": ("error",),
    "enable.partition.eof": ("true",),
    "allow.auto.create.topics": ("false",),
    "enable.idempotence": ("true",),
    "acks": ("all", "-1"),
    "request.required.acks": ("all", "-1"),
    "queuing.strategy": ("fifo",),
    "delivery.report.only.error": (),
    "transactional.id": (),
    "group.instance.id": (),
    "topic.blacklist": (),
    "logger": (),
}
_IGNORED = re.compile(r"config\.providers(\..*)?|bootstrap\.servers|metadata\.broker\.list")
_RENAMED: Final = {
    "ssl.truststore.certificates": "ssl.ca.pem",
    "ssl.keystore.key": "ssl.key.pem",
    "ssl.keystore.certificate.chain": "ssl.certificate.pem",
    "fetch.max.wait.ms": "fetch.wait.max.ms",
    "max.request.size": "message.max.bytes",
    "send.buffer.bytes": "socket.send.buffer.bytes",
    "receive.buffer.bytes": "socket.receive.buffer.bytes",
}
# How the names begin that only one kind of client takes. The others would warn of them.
_CONSUMER: Final = (
    *("group.", "fetch.", "queued.", "max.poll.", "max.partition.", "auto.commit.", "offset.store."),
    *("session.", "heartbeat.", "coordinator.", "partition.assignment.", "check.crcs", "consume.", "share."),
)
_PRODUCER: Final = (
    *("queue.", "batch.", "compression.", "linger.", "sticky.", "partitioner", "produce.", "transaction."),
    *(
        "retries",
        "message.send.",
        "message.max.",
        "message.timeout.",
        "delivery.",
        "request.",
        "enable.gapless.",
    ),
)
_SECURITY: Final = ("security.", "ssl.", "sasl.", "https.")
_FILES = re.compile(r"ssl\.(ca|key|certificate|keystore|crl)\.location")
_PEM = re.compile(r"(-----BEGIN [A-Z0-9 ]+-----)([A-Za-z0-9+/=\s]+)(-----END [A-Z0-9 ]+-----)")
_JAAS: Final = "sasl.jaas.config"
_CALLBACK: Final = "oauth_cb"
_MECHANISM: Final = ("sasl.mechanism", "sasl.mechanisms")
_NO_SUCH_SETTING: Final = "the.end.of.the.settings"
_SILENT = logging.Logger("librdkafka", logging.CRITICAL + 1)


class _Setting(NamedTuple):
    given_as: str
    name: str
    value: str


class ClientSettings:
    """Raises ValueError for a setting that can't be used. References to secrets stay as they are, also in
    a pickle: each call of `consumer`, `producer` or `admin` reads them anew, or raises NotOnThisMachine.
    """

    def __init__(self, bootstrap_servers: str, config: Mapping[str, Any] | None = None) -> None:
        if not isinstance(bootstrap_servers, str) or not bootstrap_servers.strip():
            raise ValueError("the bootstrap servers must be HOST:PORT, or several with commas between")
        self.bootstrap_servers = bootstrap_servers
        given = {name: _text(name, value) for name, value in (config or {}).items() if name != _CALLBACK}
        self.tokens = _take_tokens(bootstrap_servers, given, (config or {}).get(_CALLBACK))
        self._settings: dict[str, _Setting] = {}
        for setting in _translate(given):
            if other := self._settings.get(setting.name):
                raise _refusal(setting.given_as, f"sets what {brief(other.given_as)} sets: give only one")
            self._settings[setting.name] = setting
            if setting.name != _JAAS:
                _check(setting, value_is_known=not REFERENCE.search(setting.value))
        self._check_together()

    def __repr__(self) -> str:
        return f"<ClientSettings for {self.bootstrap_servers}>"

    @property
    def group_id(self) -> str | None:
        group = self._settings.get("group.id")
        return resolve(group.given_as, group.value) or None if group else None

    def consumer(self) -> dict[str, Any]:
        return self._resolved(without=_PRODUCER)

    def producer(self) -> dict[str, Any]:
        return self._resolved(without=_CONSUMER)

    def admin(self) -> dict[str, Any]:
        return self._resolved(without=_CONSUMER + _PRODUCER)

    def _resolved(self, without: tuple[str, ...]) -> dict[str, Any]:
        resolved: dict[str, Any] = {"bootstrap.servers": self.bootstrap_servers}
        resolved |= {_CALLBACK: self.tokens} if self.tokens else {}
        for setting in self._settings.values():
            if not setting.name.startswith(without):
                resolved |= _resolve(setting)
        return resolved

    def _check_together(self) -> None:
        """Makes clients with no servers and no login, which connect to nothing."""

        def tuning(without: tuple[str, ...]) -> dict[str, str]:
            return {
                name: value
                for _, name, value in self._settings.values()
                if not name.startswith(without + _SECURITY) and not REFERENCE.search(value)
            }

        if producer := tuning(_CONSUMER):
            quiet_client(Producer, producer | {"transactional.id": "check"})
        if consumer := tuning(_PRODUCER):
            quiet_client(Consumer, consumer | {"group.id": "check"}).close()


def quiet_client(kind: Callable[[dict[str, Any]], Client], settings: Mapping[str, Any]) -> Client:
    """A client that logs nothing. Settings that don't go together raise ValueError."""
    try:
        return kind({**settings, "logger": _SILENT})
    except KafkaException as error:
        # "Failed to create producer: CAUSE", and after any further colon, values.
        cause = error.args[0].str().partition(": ")[2].partition(": ")[0]
        raise ValueError(f"Kafka's client can't start with these settings: {cause}") from None


def _text(name: str, value: object) -> str:
    if not isinstance(value, str | int | float):
        raise _refusal(name, "must be text or a number")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _take_tokens(servers: str, config: dict[str, str], callback: Any) -> Tokens | None:
    """Java's lines for Amazon MSK's IAM leave the config, which then asks for OAUTHBEARER."""
    name = next((name for name in _MECHANISM if name in config), _MECHANISM[0])
    mechanism = config.get(name, "").strip()
    if mechanism == "AWS_MSK_IAM" and callback is None:
        if read_login(config.pop(_JAAS, "")):
            raise _refusal(
                _JAAS, "may have no options with AWS_MSK_IAM: choose a profile or a role with AWS_PROFILE"
            )
        config.pop("sasl.client.callback.handler.class", None)
        config[name] = "OAUTHBEARER"
        return Tokens(partial(msk_token, servers))
    if callback is None:
        return None
    if mechanism != "OAUTHBEARER":
        raise _refusal(_CALLBACK, "needs sasl.mechanism=OAUTHBEARER")
    with suppress(ImportError, AttributeError, ValueError):
        callback = pkgutil.resolve_name(callback) if isinstance(callback, str) else callback
    if not callable(callback):
        raise _refusal(_CALLBACK, "must be a function, or the MODULE:FUNCTION of one that can be imported")
    return Tokens(callback)


def _translate(config: Mapping[str, str]) -> Iterator[_Setting]:
    """The settings in librdkafka's words. A JAAS line that is all one reference has to wait."""
    trust_store = config.get("ssl.truststore.type", "").upper()
    key_store = config.get("ssl.keystore.type", "PKCS12").upper()
    if trust_store != "PEM" and (trust_store or "ssl.truststore.location" in config):
        raise _refusal("ssl.truststore.type", "must be PEM: export the certificates with keytool -list -rfc")
    if key_store not in ("PEM", "PKCS12"):
        raise _refusal("ssl.keystore.type", "must be PEM or PKCS12: convert with keytool -importkeystore")

    for name, value in config.items():
        if _IGNORED.fullmatch(name) or name in ("ssl.truststore.type", "ssl.keystore.type"):
            continue
        check_references(name, value)
        # librdkafka also takes a topic's settings with this prefix.
        harmless = _RESERVED.get(name, _RESERVED.get(name.removeprefix("topic.")))
        if harmless is not None:
            if value.strip().lower() not in harmless:
                raise _refusal(name, "is one that the guarantee depends on: leave it out")
        elif name == _JAAS and not REFERENCE.fullmatch(value.strip()):
            yield from (_Setting(name, *option) for option in _login(value).items())
        elif name == "ssl.truststore.location":
            yield _Setting(name, "ssl.ca.location", value)
        elif name == "ssl.keystore.location" and key_store == "PEM":
            yield _Setting(name, "ssl.key.location", value)
            yield _Setting(name, "ssl.certificate.location", value)
        elif name == "ssl.endpoint.identification.algorithm":
            yield _Setting(name, name, value.strip() or "none")
        elif name == "buffer.memory":
            if not value.strip().isdecimal():
                raise _refusal(name, "must be a number of bytes")
            yield _Setting(name, "queue.buffering.max.kbytes", str(int(value) // 1024))
        elif name in ("send.buffer.bytes", "receive.buffer.bytes") and value.strip() == "-1":
            pass  # The system's size, which is librdkafka's default.
        else:
            # Java trims a value, and a space at the end of a line is hard to see.
            yield _Setting(name, _RENAMED.get(name, name), value if "password" in name else value.strip())


def _login(jaas: str) -> dict[str, str]:
    options = read_login(jaas)
    if options.keys() != {"username", "password"}:
        raise _refusal(_JAAS, 'must give username="..." and password="...", for PLAIN or SCRAM, and no more')
    return {f"sasl.{name}": text for name, text in options.items()}


def _resolve(setting: _Setting) -> dict[str, str]:
    value = resolve(setting.given_as, setting.value)
    if setting.name == _JAAS:
        return _login(value)
    if value != setting.value:
        _check(setting._replace(value=value), value_is_known=True)
    if _FILES.fullmatch(setting.name) and value != "probe" and not os.access(value, os.R_OK):
        raise NotOnThisMachine(
            f"the Kafka setting {brief(setting.given_as)} names a file that can't be read here"
        )
    return {setting.name: _PEM.sub(_in_lines, value) if setting.name.endswith(".pem") else value}


def _in_lines(pem: re.Match[str]) -> str:
    """A properties file joins a PEM's lines, which Java doesn't mind and OpenSSL does."""
    return "\n".join(["", pem[1], *textwrap.wrap("".join(pem[2].split()), 64), pem[3], ""])


def _check(setting: _Setting, value_is_known: bool) -> None:
    """Asks librdkafka, which reads settings in order and stops at a wrong one, so no client is made."""
    try:
        Producer({setting.name: setting.value, _NO_SUCH_SETTING: ""})
    except (KafkaException, AttributeError, TypeError, ValueError) as error:
        complaint = str(error)
        if _NO_SUCH_SETTING in complaint:
            return
        # The others come from settings that take a Python object, such as a callback.
        if not isinstance(error, KafkaException) or re.search("No such configuration|Java", complaint):
            raise _refusal(
                setting.given_as, "is not librdkafka's, nor a Java one that can be translated"
            ) from None
        if value_is_known:
            raise _refusal(setting.given_as, "has a value that librdkafka doesn't take") from None


def _refusal(name: str, why: str) -> ValueError:
    return ValueError(f"the Kafka setting {brief(name)} {why}")
