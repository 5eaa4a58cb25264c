"""Checks a job's history against the rules. It needs no exact watermark, only a bound on it."""

from collections import Counter, defaultdict


def faults(sent, received, lateness, replays=False, excused=()):
    """Returns the serial numbers of the offending records, by kind of fault.

    With `replays`, a crash may have written a record's output again. It still may not emit a second copy of
    a key: the copies share a partition, so the same one comes first in every replay. `excused` records may
    be late though they were on time.
    """
    found = defaultdict(list)
    times_out = Counter(record.serial for record in received)
    found["lost"] = [serial for serial in range(len(sent)) if not times_out[serial]]
    found["repeated"] = [] if replays else [serial for serial, count in times_out.items() if count > 1]

    emitted = {}
    for output, serial, message in received:
        if output == "unique" and emitted.setdefault(message.key, serial) != serial:
            found["emitted twice"].append(serial)

    for output, serial, message in received:
        original, acknowledged, valid = sent[serial]
        if output != "unique":
            own = tuple(header for header in message.headers if not header[0].startswith("dedup-"))
            message = message._replace(headers=own)
        if message != original:
            found["changed"].append(serial)
        if valid == (output == "invalid"):
            found["wrongly valid or invalid"].append(serial)
        if (
            output == "late"
            and original.timestamp >= acknowledged - lateness * 1000
            and serial not in excused
        ):
            found["on time but late"].append(serial)
        if output in ("duplicates", "conflicts") and original.key not in emitted:
            found["duplicate of nothing"].append(serial)
    return {kind: serials for kind, serials in found.items() if serials}


def check(traffic, lateness, replays=False, excused=()):
    found = faults(traffic.sent, traffic.received(), lateness, replays, excused)
    assert not found, {kind: f"{len(serials)}, such as {serials[:5]}" for kind, serials in found.items()}
