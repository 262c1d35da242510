import pytest

_figures = []


@pytest.fixture
def report(benchmark):
    """Keeps a figure with the saved run, and prints it at the end."""

    def keep(name, value):
        benchmark.extra_info[name] = value
        if benchmark.enabled:
            _figures.append(f"{name}: {value:,.2f}")

    return keep


def pytest_terminal_summary(terminalreporter):
    for line in _figures:
        terminalreporter.write_line(line)
