"""Sources and dead letters for Kafka: consumer groups and share groups."""
