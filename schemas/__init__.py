"""Avro schemas, the event types and the codecs."""
