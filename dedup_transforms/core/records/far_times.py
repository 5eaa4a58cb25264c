"""Times outside the years 1 to 9999, which Parquet and Avro can hold and `datetime` can't."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timestamp:
    """Has the name and the member of Beam's, so that it is read as an instant wherever that is."""

    micros: int
