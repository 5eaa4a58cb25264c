VENV ?= .venv
BASE_PYTHON ?= python3
# The Beam of the environment, and so of the Flink runner and of Prism, which must match it.
BEAM ?= 2.77.0
CACHE ?= $(HOME)/.cache/dedup-transforms

PYTHON := $(VENV)/bin/python
ENV := $(VENV)/.installed
OLDEST_VENV := $(VENV)-oldest
OLDEST_TESTS := tests/beam/transforms/test_conformance.py tests/beam/runtime/test_releases.py \
	tests/plain/test_near_duplicates.py tests/files/test_exports.py tests/files/test_numbers.py \
	tests/formats/test_avro.py tests/formats/test_parquet.py tests/formats/test_text.py \
	tests/kafka/test_settings.py tests/kafka/test_command.py
export PRISM ?= $(CACHE)/bin/prism

.PHONY: run kafka-demo test test-oldest lint prism bench bench-kafka

run: $(ENV)
	$(PYTHON) pipelines/payments.py

# It needs a JDK (17), Maven and openssl.
kafka-demo: $(ENV)
	$(PYTHON) -m cluster.kafka_demo

test: $(ENV)
	$(PYTHON) -m pytest --numprocesses auto --ignore tests/flink -m "not long"

# Prism is left out: that Beam can't talk to this Prism, and its own is refused for streams.
test-oldest: $(OLDEST_VENV)/.installed
	$(OLDEST_VENV)/bin/python -m pytest --numprocesses auto -k "not PrismRunner" -m "not long" --disable-warnings \
		$(OLDEST_TESTS)

lint: $(ENV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(VENV)/bin/lint-imports --no-cache

prism: $(PRISM)

$(PRISM):
	GOBIN=$(dir $@) go install github.com/apache/beam/sdks/v2/go/cmd/prism@v$(BEAM)

$(ENV): setup.py requirements.txt
	$(BASE_PYTHON) -m venv $(VENV)
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --editable '.[dev]' 'apache-beam==$(BEAM)'
	touch $@

# Every minimum of requirements.txt, exactly. They all have wheels for Python 3.10 and 3.11.
$(OLDEST_VENV)/.installed: requirements.txt
	$(BASE_PYTHON) -m venv $(OLDEST_VENV)
	sed 's/>=/==/' $< > $(OLDEST_VENV)/minimums.txt
	$(OLDEST_VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--requirement $(OLDEST_VENV)/minimums.txt --editable . pytest pytest-xdist
	touch $@

bench: $(ENV)
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --editable '.[bench]'
	$(PYTHON) -m benchmarks.transform
	$(PYTHON) -m benchmarks.reading
	$(PYTHON) -m benchmarks.scale
	$(PYTHON) -m benchmarks.files
	$(PYTHON) -m benchmarks.classes
	$(PYTHON) -m benchmarks.similarity scaling
	$(PYTHON) -m benchmarks.kafka
	$(PYTHON) -m benchmarks.start
	$(PYTHON) -m benchmarks.audit 2000000
	$(PYTHON) -m benchmarks.flink

bench-kafka: $(ENV)
	$(PYTHON) -m benchmarks.kafka

include flink.mk
