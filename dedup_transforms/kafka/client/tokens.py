"""Tokens for SASL's OAUTHBEARER: from the user's function, or from AWS's signer."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

from dedup_transforms.kafka.client.properties import NotOnThisMachine
from dedup_transforms.log import LOGGER

_MSK_HOST: Final = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com\b")


@dataclass(frozen=True)
class Tokens:
    """librdkafka's `oauth_cb`. The client calls it on a thread of its own, and hides why it failed."""

    function: Callable[[str | None], Any]

    def __call__(self, config: str | None) -> Any:
        try:
            return self.fetch(config)
        except NotOnThisMachine as error:
            LOGGER.warning("Kafka's login is held up: %s.", error)
            raise

    def fetch(self, config: str | None) -> Any:
        try:
            return self.function(config)
        except Exception as error:
            raise NotOnThisMachine(f"no token can be had here ({type(error).__name__}: {error})") from error


def msk_token(servers: str, _: str | None) -> tuple[str, float]:
    """Signed with the credentials that AWS's libraries find."""
    try:
        from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token
    except ImportError:
        raise ImportError("AWS_MSK_IAM needs the extra msk of dedup-transforms") from None
    host = _MSK_HOST.search(servers)
    region = host[1] if host else os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not region:
        raise LookupError("the brokers' names hold no region, so set AWS_REGION")
    try:
        token, expiry_ms = generate_auth_token(region)
    except AttributeError:  # the signer's way of saying so
        raise LookupError("AWS's credentials were not found") from None
    return token, expiry_ms / 1000
