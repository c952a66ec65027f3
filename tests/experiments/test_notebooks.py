"""Every cell of every notebook runs in a real kernel, with less training and no download."""

import nbformat
import pytest

from experiments.notebooks.execute import NOTEBOOKS, execute
from tests.conftest import ROOT
from tests.helpers import random_model

QUICK = {
    "tour": "config.train.steps = 3",
    "finetune": "start, settings = {model!r}, {{'model.image_size': 16, 'train.steps': 3}}",
    "residual_scheme": "settings, schemes, seeds = {{'train.steps': 3}}, schemes[1:], 2",
}


def kinds_of_output(notebook):
    return [
        sorted(kind for output in cell.get("outputs", ()) for kind in output.get("data", ()))
        for cell in notebook.cells
    ]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_shows_what_was_stored(path, tmp_path, monkeypatch):
    for name, value in {"PYTHONPATH": ROOT, "JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": 1}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    random_model(depth=1).save(tmp_path / "model")
    fresh = execute(path, QUICK[path.stem].format(model=str(tmp_path / "model")))
    assert kinds_of_output(fresh) == kinds_of_output(nbformat.read(path, as_version=4))
    assert any("image/png" in kinds for kinds in kinds_of_output(fresh))
    assert path.stat().st_size < 500_000
