"""The commands that work beside the job, run in this process."""

import contextlib
import io
import json
from typing import NamedTuple

from dedup_transforms.cli.main import main


class Done(NamedTuple):
    status: int
    out: str
    err: str


def run(command, *flags, stderr=io.StringIO):
    """Of flags with one name, the last counts. One with no value after its `=` is left out."""
    by_name = {flag.partition("=")[0]: flag for flag in flags}
    out, err = io.StringIO(), stderr()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([command, *(flag for flag in by_name.values() if not flag.endswith("="))])
    return Done(status, out.getvalue(), err.getvalue())


def audit(*flags):
    done = run("audit", "--json", *flags)
    assert done.out, done.err
    report = json.loads(done.out)
    assert report["status"] == done.status
    return report


def audit_faults(traffic, lateness):
    """For a job that has read all of the traffic, by the key `event_id` and the time `created_at`."""
    report = audit(*traffic.flags(), "--key=event_id", "--time=created_at", f"--allowed-lateness={lateness}")
    assert report["records"] == len(traffic.sent)
    return {"audit": report["findings"][:5] + report["doubts"]} if report["status"] else {}
