"""`dedup-transforms kafka`: from topics to topics and a table, in this process or on Flink."""

import argparse
import importlib
from collections.abc import Sequence

from dedup_transforms.cli.kafka_flags import add_arguments as add_arguments
from dedup_transforms.cli.kafka_request import read_request


def run(args: argparse.Namespace, beam_args: Sequence[str]) -> int:
    request = read_request(args, beam_args)
    way = "kafka_flink" if request.beam_args else "kafka_inline"  # only the first waits for Beam
    status: int = importlib.import_module(f"{__package__}.{way}").run(request)
    return status
