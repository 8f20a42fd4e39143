"""Run the example notebook on a Jupyter kernel."""

from pathlib import Path

import loky
import nbformat
from nbclient import NotebookClient

NOTEBOOK_PATH = Path(__file__).parents[2] / "examples" / "notebook.ipynb"
SPY_CELL = """
from unittest.mock import patch

from trialwise.execution.local_pool import LocalProcessPool

submit_spy = patch.object(
    LocalProcessPool, "submit", autospec=True, side_effect=LocalProcessPool.submit
).start()
"""
# Appended to the notebook, so that the first update of a bar does not depend on the processor's speed.
PROGRESS_CELL = """
import time

from trialwise.execution import progress

with progress.track_progress("<Waiting>", 2) as advance:
    time.sleep(1.1 * progress.REFRESH_INTERVAL_SECONDS)
    advance()
submit_spy.call_count
"""


class RecordingClient(NotebookClient):
    """Keeps the HTML of every display and update; a notebook keeps only the last of each display."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.displayed_html = []

    def process_message(self, msg, cell, cell_index):
        if msg["msg_type"] in ("display_data", "update_display_data"):
            self.displayed_html.append(msg["content"]["data"].get("text/html", ""))
        return super().process_message(msg, cell, cell_index)


def test_notebook_has_no_stored_outputs():
    assert not any(cell.get("outputs") for cell in nbformat.read(NOTEBOOK_PATH, as_version=4).cells)


def test_notebook_runs_with_workers_progress_bars_and_no_warnings(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):  # ignore the user's own kernels
        monkeypatch.setenv(name, str(tmp_path / name))
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(SPY_CELL))
    notebook.cells.append(nbformat.v4.new_code_cell(PROGRESS_CELL))
    client = RecordingClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}})
    client.execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.output_type == "stream"] == []
    model, trials, study, fit, walk_study, figure, submit_count = (
        output.data for output in outputs if output.output_type == "execute_result"
    )
    assert "Regression(" in model["text/html"]
    assert "400 trials of 4 subjects" in trials["text/html"]
    assert "Population effects under effect" in study["text/html"]
    assert "drift.hard" in fit["text/html"]
    assert "Study of 2 subjects and 2 models" in walk_study["text/html"]
    assert "failed" not in walk_study["text/html"]
    assert "image/png" in figure
    assert int(submit_count["text/plain"]) >= 4 or loky.cpu_count() == 1

    assert '<progress value="0" max="4"></progress> Fitting 0/4' in client.displayed_html
    update = '<progress value="1" max="2"></progress> &lt;Waiting&gt; 1/2, '
    assert any(html.startswith(update) for html in client.displayed_html)
    assert {output.data["text/html"] for output in outputs if output.output_type == "display_data"} == {""}
