"""The flags that say how a Kafka record is read, and which of its parts are its key."""

import argparse
import pkgutil
from typing import Any

from dedup_transforms.cli.errors import UsageError
from dedup_transforms.cli.options import settings_arguments
from dedup_transforms.core.errors import brief
from dedup_transforms.kafka.records import KAFKA_KEY, TOPIC, KeyBesideValue, header_field, parse_json


def reading_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `Settings.of`."""
    beside = [KAFKA_KEY] * args.kafka_key + [header_field(name) for name in args.key_header or ()]
    if not (beside or args.key or args.content):
        raise UsageError(
            "say which records are the same: give --key-header NAME, --key FIELD, --kafka-key or --content"
        )
    if args.content and (beside or args.key_topic):
        flag = "--kafka-key" if args.kafka_key else "--key-header" if beside else "--key-topic"
        raise UsageError(f"give {flag} or --content, not both")
    arguments, parse = settings_arguments(args, keyless=True), _own_parser(args)
    if beside := [TOPIC] * args.key_topic + beside:
        reads_fields = args.key or args.time or args.compare or args.ignore
        parse = KeyBesideValue(parse or (parse_json if reads_fields else None), tuple(beside))
        arguments["key"] = [*beside, *(args.key or ())]
    return {**arguments, "key_version": args.key_version, "parse": parse or parse_json}


def _own_parser(args: argparse.Namespace) -> Any:
    try:
        parse = args.parse and pkgutil.resolve_name(args.parse)
    except Exception as error:  # the module's own code may raise anything
        raise UsageError(
            f"--parse takes MODULE:FUNCTION, and {brief(args.parse)} can't be had: {error}"
        ) from error
    if args.parse and not callable(parse):
        raise UsageError(f"--parse takes MODULE:FUNCTION, and {brief(args.parse)} is no function")
    return parse
