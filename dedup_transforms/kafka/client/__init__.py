"""Kafka itself, through confluent-kafka. It knows nothing of keys or verdicts."""
