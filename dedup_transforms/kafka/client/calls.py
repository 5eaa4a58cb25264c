"""How long Kafka's clients are waited for, and what their errors mean for the job."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Final, TypeVar

from confluent_kafka import KafkaError, KafkaException

from dedup_transforms.kafka.errors import Fenced, Interrupted, JobError, TooLarge

Result = TypeVar("Result")

PATIENCE_SECONDS: Final = 30
ATTEMPT_SECONDS: Final = 5
CLIENT_LOGGER: Final = logging.getLogger("dedup_transforms.librdkafka")

_PAUSE_SECONDS: Final = 0.1
SOCKET_TIMEOUT_MS: Final = 10_000
"""A frozen broker keeps its connections open. With librdkafka's limits, it is waited for over a minute."""
_DEFAULTS: Final = {
    "socket.timeout.ms": SOCKET_TIMEOUT_MS,
    "socket.connection.setup.timeout.ms": SOCKET_TIMEOUT_MS,
    "reconnect.backoff.max.ms": 1000,
}

_FENCED: Final = (KafkaError._FENCED, KafkaError.PRODUCER_FENCED, KafkaError.INVALID_PRODUCER_EPOCH)
_TOO_LARGE: Final = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
# All that neither time nor a new client cures.
REFUSED: Final = (
    *_TOO_LARGE,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_GROUP_ID,
    KafkaError.INVALID_MSG,
    KafkaError.INVALID_PARTITIONS,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError.INVALID_REQUEST,
    KafkaError.INVALID_TIMESTAMP,
    KafkaError.INVALID_TRANSACTION_TIMEOUT,
    KafkaError.POLICY_VIOLATION,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.UNSUPPORTED_COMPRESSION_TYPE,
    KafkaError.UNSUPPORTED_FOR_MESSAGE_FORMAT,
    KafkaError.UNSUPPORTED_VERSION,
    KafkaError._BAD_COMPRESSION,
    KafkaError._BAD_MSG,
    KafkaError._NOT_IMPLEMENTED,
)


def new_client(kind: Callable[[dict[str, Any]], Result], settings: Mapping[str, Any]) -> Result:
    """Polling it raises JobError once a broker has refused its login."""
    try:
        return kind({**_DEFAULTS, "error_cb": _heed, **settings, "logger": CLIENT_LOGGER})
    except KafkaException as error:  # such as for a certificate that is not on this machine
        has_no_token = error.args[0].code() == KafkaError.SASL_AUTHENTICATION_FAILED
        failure = Interrupted if has_no_token else JobError
        raise failure(f"Kafka's client can't be made: {error.args[0].str()}") from None


def patiently(
    what: str, attempt: Callable[[], Result], should_stop: Callable[[], bool] = lambda: False
) -> Result:
    """Repeats an attempt, which has its own time limit, for as long as another may succeed."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            with _unwrapping():
                return attempt()
        except KafkaException as raised:
            error = raised.args[0]
        failure = explain(what, error)
        is_final = error.fatal() or error.txn_requires_abort() or not isinstance(failure, Interrupted)
        if is_final or should_stop() or time.monotonic() > deadline:
            raise failure
        time.sleep(_PAUSE_SECONDS)


@contextmanager
def asking(what: str) -> Iterator[None]:
    try:
        with _unwrapping():
            yield
    except KafkaException as error:
        raise explain(what, error.args[0]) from None


@contextmanager
def _unwrapping() -> Iterator[None]:
    """The client may log while its own error is pending, and Python then wraps that error."""
    try:
        yield
    except SystemError as error:
        cause: BaseException = error
        while isinstance(cause, SystemError) and cause.__cause__:
            cause = cause.__cause__
        raise cause from None


def explain(what: str, error: KafkaError) -> Exception:
    if error.code() in _FENCED:
        return Fenced()
    if error.code() in _TOO_LARGE:
        return TooLarge(f"a record is too large: raise its topic's max.message.bytes ({error.str()})")
    if error.code() in REFUSED:
        return JobError(f"Kafka refused to {what}: {error.str()}")
    return Interrupted(f"Kafka failed to {what}: {error.str()}")


def _heed(error: KafkaError) -> None:
    # A connection that breaks during a login has the same code, and a local cause.
    if error.code() == KafkaError._AUTHENTICATION and "Local:" not in error.str():
        raise JobError(f"Kafka refused the login: {error.str()}")
    CLIENT_LOGGER.debug("%s", error.str())
