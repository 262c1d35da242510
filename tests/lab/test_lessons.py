"""A notebook still runs after the change that it invites."""

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT


@pytest.mark.slow
def test_a_queue_bound_in_advance_gives_analytics_every_event(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks/1-queue-or-log.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code" and "brokerlab.compare" not in cell.source]
    cells[0].source = cells[0].source.replace("GROUPS = [", 'GROUPS = ["analytics", ')
    notebook.cells = cells
    NotebookClient(notebook).execute(cwd=str(tmp_path))
    assert "'rabbitmq-quorum': ['placed', 'paid', 'shipped']" in cells[-1].outputs[-1].data["text/plain"]
