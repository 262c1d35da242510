"""Drivers run handlers, and carry messages between the core and a source."""
