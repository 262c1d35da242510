"""The producer, its sender for each broker, and the outbox."""
