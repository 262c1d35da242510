"""Runs one variant on one lane in real processes, records its history, and judges it."""
