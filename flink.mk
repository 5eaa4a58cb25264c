# These need a JDK (17), Maven and, for the tests, PostgreSQL's server. FLINK=2.0 picks that version.
export FLINK ?= 1.20

.PHONY: flink-demo test-flink test-flink-long bench-flink bench-scale bench-month

flink-demo: $(ENV)
	$(PYTHON) -m cluster.demo

test-flink: $(ENV)
	$(PYTHON) -m pytest tests/flink -m "not long" --durations 5

test-flink-long: $(ENV)
	$(PYTHON) -m pytest tests/flink tests/kafka -m long --capture no

bench-flink: $(ENV)
	$(PYTHON) -m benchmarks.flink
	$(PYTHON) -m benchmarks.failover

bench-scale: $(ENV)
	$(PYTHON) -m benchmarks.lanes

bench-month: $(ENV)
	$(PYTHON) -m benchmarks.month
