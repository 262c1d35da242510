"""Shows a result. The result is the only input."""
