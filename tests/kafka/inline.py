"""The inline command, as a real process."""

import contextlib
import http.client
import random
import signal
import sys
import time
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from cluster.flink import ROOT
from cluster.jobs import KAFKA_COMMAND
from cluster.processes import HOST, PATIENCE, Process, free_port, wait_for
from tests.flink.checker import faults
from tests.kafka.proving import audit_faults

LATENESS = 10
RULES = ("--key=event_id", "--time=created_at", f"--allowed-lateness={LATENESS}")


class Inline(Process):
    def __init__(self, folder, traffic, *flags, rules=RULES, address=None, program=KAFKA_COMMAND, **popen):
        self.traffic = traffic
        replaced = {flag.partition("=")[0] for flag in flags} - {"--topic"}
        (quick := folder / "quick.properties").exists() or quick.write_text("session.timeout.ms=1500")
        usual = [*traffic.flags(address), f"--kafka-config={quick}"]  # or a start waits 8 s for a killed one
        usual = [flag for flag in usual if flag.partition("=")[0] not in replaced]
        command = [sys.executable, *program, *usual, *rules, *flags]
        super().__init__(command, folder / f"inline-{time.monotonic_ns()}.log", cwd=ROOT, **popen)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def wait_until_started(self):
        self.wait_for("it started", lambda: "Started, with" in self.output())

    def wait_until_standing_by(self):
        self.wait_for("it stood by", lambda: "Standing by, with" in self.output())

    def outputs(self, messages, **where):
        """Sends the messages, and returns the outputs that they left by."""
        serials = self.traffic.send(messages, **where)
        self.wait_for("the records came out", lambda: self.traffic.has_come_out(serials))
        return self.traffic.outputs_of(serials)

    def last_words(self):
        """The status and the last line of a run that ends by itself."""
        wait_for("the command to end", lambda: self.exit_code is not None)
        return self.exit_code, self.output().splitlines()[-1]

    def stops_saying(self, *words):
        status, line = self.last_words()
        assert status != 0
        assert all(word in line for word in words), line

    def freeze_in_a_transaction(self, broker):
        """It needs a load."""
        unique = [(self.traffic.topic_of("unique"), 0)]
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            if broker.ends(unique, stable=True) != broker.ends(unique):
                self.send_signal(signal.SIGSTOP)
                time.sleep(0.5)  # for a commit that is on its way
                if broker.ends(unique, stable=True) != broker.ends(unique):
                    return
                self.send_signal(signal.SIGCONT)
        raise TimeoutError(self.output())


class Replica(Inline):
    """With probes and metrics."""

    def __init__(self, folder, traffic, *flags, **more):
        self.port = free_port()
        super().__init__(folder, traffic, f"--http={HOST}:{self.port}", *flags, **more)

    def status(self, path):
        return get(self.port, path)[0]

    def metrics(self):
        return metrics(self.port)

    def wait_until(self, name, condition):
        """Returns the metrics, once this one is known and meets the condition."""

        def met():
            return found if name in (found := self.metrics()) and condition(found[name]) else None

        return self.wait_for(f"{name} was right", met)


def pair(start, *flags, **more):
    (first := start(*flags, **more)).wait_until_started()
    (second := start(*flags, **more)).wait_until_standing_by()
    return first, second


def get(port, path):
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=PATIENCE)) as connection:
        try:
            connection.request("GET", path)
            return (response := connection.getresponse()).status, response.read().decode()
        except ConnectionError:
            return None, ""


def metrics(port):
    """By their names less the prefix. A role goes by its label."""
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return {
        sample.labels.get("role", sample.name.removeprefix("dedup_transforms_")): sample.value
        for family in families
        for sample in family.samples
    }


def history_faults(traffic):
    received = traffic.received()
    print(f"\n{len(traffic.sent)} sent; out: {dict(Counter(r.output for r in received))}")
    emitted = {record.message.key for record in received if record.output == "unique"}
    never = {sent.message.key for sent in traffic.sent} - emitted
    found = faults(traffic.sent, received, LATENESS) | audit_faults(traffic, LATENESS)
    return found | ({"never emitted": list(never)} if never else {})


def kill_often(folder, traffic, kills, seed, program=KAFKA_COMMAND):
    """Most kills come while it commits, and some while it recovers. Returns the history's faults."""
    rng = random.Random(seed)
    # Retries reach past the lateness, so that some come after their first copy is forgotten.
    with traffic.load(per_second=500, reach=1500 * LATENESS, restamp=True):
        for _ in range(kills):
            with Inline(folder, traffic, program=program) as job:
                if rng.random() < 0.75:
                    job.wait_until_started()
                time.sleep(rng.uniform(0, 0.8))
                assert job.exit_code is None, job.output()
    with Inline(folder, traffic, program=program) as job:
        job.wait_for("all came out", traffic.has_come_out)
    return history_faults(traffic)
