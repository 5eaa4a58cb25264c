"""A job of one shard, in which a Kafka record stands for 100,000 keys. Every release can run it.

Its first argument is the checkout that holds pipelines/beam_connector.py.
"""

import runpy
import sys

import apache_beam as beam
import numpy as np
import pyarrow as pa

from dedup_transforms import DeduplicateBatches

connector = runpy.run_path(f"{sys.argv[1]}/pipelines/beam_connector.py")
pipeline, args = connector["start"](sys.argv[2:])
outputs = (
    pipeline
    | "Read" >> connector["Read"](args)
    | "Expand" >> beam.Map(lambda r: pa.record_batch({"id": np.arange(100_000) + 100_000 * int(r.value)}))
    | "Deduplicate" >> DeduplicateBatches("id", allowed_lateness="1d", shards=1)
)
for name in ("late", "invalid"):
    outputs[name] | f"Show {name}" >> beam.Map(print)
pipeline.run().wait_until_finish()
