"""The flags that say how a Kafka record is read, and which of its parts are its key."""

import argparse
import pkgutil
from typing import Any

from dedup_transforms.cli.errors import UsageError, naming_files
from dedup_transforms.cli.options import naming_flags, settings_arguments
from dedup_transforms.cli.table_flags import table_settings
from dedup_transforms.core.errors import brief
from dedup_transforms.core.records.expression import names_read
from dedup_transforms.kafka.client.properties import read_properties
from dedup_transforms.kafka.records import (
    DECODED_KEY,
    KAFKA_KEY,
    TOPIC,
    KeyBesideValue,
    header_field,
    parse_json,
)
from dedup_transforms.kafka.registry.parser import RegistryParser


def reading_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `Settings.of`."""
    beside = [DECODED_KEY if args.schema_registry else KAFKA_KEY] * args.kafka_key + [
        header_field(name) for name in args.key_header or ()
    ]
    if not (beside or args.key or args.content):
        raise UsageError(
            "say which records are the same: give --key-header NAME, --key FIELD, --kafka-key or --content"
        )
    if args.content and (beside or args.key_topic):
        flag = "--kafka-key" if args.kafka_key else "--key-header" if beside else "--key-topic"
        raise UsageError(f"give {flag} or --content, not both")
    arguments, parse = settings_arguments(args, keyless=True), _own_parser(args)
    if beside := [TOPIC] * args.key_topic + beside:
        stored = names_read(*(own[0] for own in table_settings(args).get("columns", {}).values()))
        reads_fields = (
            args.key or args.time or args.compare or args.ignore or set(stored) - {"value", *beside}
        )
        topics = tuple(name for names in args.topic for name in names.split(","))
        parse = KeyBesideValue(parse or (parse_json if reads_fields else None), tuple(beside), topics)
        arguments["key"] = [*beside, *(args.key or ())]
    return {**arguments, "key_version": args.key_version, "parse": parse or parse_json}


def _own_parser(args: argparse.Namespace) -> Any:
    if args.schema_registry is not None:
        if args.parse:
            raise UsageError("give --schema-registry or --parse, not both")
        with naming_files(), naming_flags():
            path = args.schema_registry_config
            return RegistryParser(args.schema_registry, read_properties(path) if path else None)
    if args.schema_registry_config:
        raise UsageError("--schema-registry-config needs --schema-registry")
    try:
        parse = args.parse and pkgutil.resolve_name(args.parse)
    except Exception as error:  # the module's own code may raise anything
        raise UsageError(
            f"--parse takes MODULE:FUNCTION, and {brief(args.parse)} can't be had: {error}"
        ) from error
    if args.parse and not callable(parse):
        raise UsageError(f"--parse takes MODULE:FUNCTION, and {brief(args.parse)} is no function")
    return parse
