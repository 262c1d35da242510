"""Installs, starts, stops and breaks real brokers on this machine, without Docker or root."""
