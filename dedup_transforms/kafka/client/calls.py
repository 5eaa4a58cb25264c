"""What an error of Kafka's client means for the job."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from confluent_kafka import KafkaError, KafkaException

from dedup_transforms.kafka.errors import Fenced, Interrupted, JobError

PATIENCE_SECONDS: Final = 30
CLIENT_LOGGER: Final = logging.getLogger("dedup_transforms.librdkafka")

_FENCED: Final = (KafkaError._FENCED, KafkaError.PRODUCER_FENCED, KafkaError.INVALID_PRODUCER_EPOCH)
_TOO_LARGE: Final = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
REFUSED: Final = (
    *_TOO_LARGE,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_CONFIG,
    KafkaError.POLICY_VIOLATION,
    KafkaError.INVALID_TIMESTAMP,
    KafkaError._BAD_COMPRESSION,
    KafkaError._BAD_MSG,
    KafkaError._NOT_IMPLEMENTED,
)


@contextmanager
def asking(what: str) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        raise explain(what, error.args[0]) from None


def explain(what: str, error: KafkaError) -> Exception:
    if error.code() in _FENCED:
        return Fenced()
    if error.code() in _TOO_LARGE:
        return JobError(
            f"a record is too large for its topic: raise its max.message.bytes, or your"
            f" max.request.size ({error.str()})"
        )
    if error.code() in REFUSED:
        return JobError(f"Kafka refused to {what}: {error.str()}")
    return Interrupted(f"Kafka failed to {what}: {error.str()}")
