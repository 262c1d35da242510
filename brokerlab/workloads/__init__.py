"""The events that a run sends: generated orders, or the rows of a user's file."""
