"""The lanes `kafka` and `kafka-share`: their topics, groups and dead letters."""
