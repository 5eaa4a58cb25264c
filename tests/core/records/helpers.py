from dedup_transforms.core.extractor import Extractor
from dedup_transforms.core.records.arrow import ArrowRows
from dedup_transforms.core.records.parsed import Values
from dedup_transforms.core.settings import Settings

NOW = 1_800_000_000 * 10**6


def read_batch(batch, *args, **settings):
    settings = Settings.of(*args, **settings)
    return Extractor(settings).read(ArrowRows(batch, settings), NOW)


def read_values(records, *args, **settings):
    return Extractor(Settings.of(*args, **settings)).read(Values(records), NOW)


def reasons(reading):
    return {position: problem.reason for position, problem in reading.problems.items()}
