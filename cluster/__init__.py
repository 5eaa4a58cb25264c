"""Real Kafka, Flink and PostgreSQL servers on loopback, for the demo, the tests and the benchmark."""
