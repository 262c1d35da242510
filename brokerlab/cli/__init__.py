"""The command line. Data goes to stdout, and progress to stderr."""
