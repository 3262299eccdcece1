"""The notebooks, run on a tiny model, and what is saved in them."""

from pathlib import Path

import nbformat
import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
SMALL = "REQUESTS = 40; TENSOR = CARDS = 2; LAYER = 0; SAMPLES = GROUP = STEPS = 2; LENGTH = 32"


def shown(notebook):
    """The kinds of each code cell's results."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    kinds = {"image/png", "text/html"}
    return [[kinds.intersection(o.data) for o in cell.outputs if "data" in o] for cell in cells]


def test_the_saved_notebooks_were_run_from_top_to_bottom():
    assert len(NOTEBOOKS) == 9
    for path in NOTEBOOKS:
        cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
        outputs = [output for cell in cells for output in cell.outputs]
        assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws_what_it_drew(path, folder, tmp_path):
    import nbclient

    notebook = nbformat.read(path, 4)
    saved = shown(notebook)
    (parameters,) = [c for c in notebook.cells if "parameters" in c.metadata.get("tags", ())]
    parameters.source += f"\nMODEL = LARGE = {str(folder)!r}; {SMALL}"
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    assert shown(notebook) == saved
