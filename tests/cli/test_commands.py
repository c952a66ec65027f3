import csv
import shutil
import subprocess
import sys

import pytest

import cait_jax as cait
from cait_jax.cli import main
from tests.conftest import ROOT
from tests.helpers import random_model, run_flags, write_folder

NAMES = ("=1+1", 'a "b", $c$', "plain")


@pytest.fixture(autouse=True)
def settings_left_alone(monkeypatch):
    monkeypatch.setattr("cait_jax.cli.startup.configure_process", lambda: None)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random_model(NAMES, depth=1).save("model")
    write_folder(tmp_path / "photos", dict.fromkeys(NAMES, 1))
    return ["--model=model", "--precision=float32"]


def test_predict_writes_names_as_text_and_survives_a_broken_file(model, tmp_path, capsys):
    shutil.copy("photos/plain/0.png", "=cmd.png")
    (tmp_path / "broken.jpg").write_bytes(b"")
    files = ["=cmd.png", "broken.jpg", "photos/plain"]
    assert main(["predict", *model, "--output=out.csv", "--attention=maps", *files]) == 0
    with open("out.csv", newline="") as file:
        first, broken, last = csv.DictReader(file)
    assert first["file"] == "'=cmd.png"
    assert {first[f"class_{k}"] for k in (1, 2, 3)} == {"'=1+1", *NAMES[1:]}
    assert sum(float(last[f"probability_{k}"]) for k in (1, 2, 3)) == pytest.approx(1, abs=1e-5)
    assert (broken["class_1"], "broken.jpg" in broken["error"]) == ("", True)
    assert len(list((tmp_path / "maps").iterdir())) == 2
    best = cait.load("model", precision="float32").predict("=cmd.png")[0]
    assert f"=cmd.png: {best.name} {best.probability:.1%}" in capsys.readouterr().out


def test_eval_and_export(model, capsys):
    assert main(["eval", *model, "--data=photos", "--per_class"]) == 0
    out = capsys.readouterr().out
    assert "top-5 100.00%" in out
    assert "on 3 images" in out
    assert "%  plain" in out
    assert main(["export", *model, "--format=timm", "--output=timm"]) == 0
    assert cait.load("timm").class_names == NAMES


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=configs/cait_s42.py"], "Did you mean"),
        (["--config=finetune"], "--config.init_from="),
        (["--config=cait_s24", "--config.data.data_dir", "none"], "--config.data.source=sample"),
        (["--config=quickstart", "--num_processes=2"], "all three"),
        (["predict", "--model=model", "absent.jpg"], "absent.jpg"),
        (["predict", "--model=model", "--output=photos/plain/0.png", "photos"], ".csv"),
        (["eval", "--model=model", "--data=sample"], "classes that the model lacks"),
    ],
)
def test_mistakes_get_one_message(arguments, message, model, capsys):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("mode", "restarts"), [("[madvise] never", 1), ("[always] madvise", 0)])
def test_the_process_restarts_once_where_huge_pages_must_be_asked_for(mode, restarts, tmp_path):
    (tmp_path / "enabled").write_text(mode)
    code = (
        "import os, pathlib, sys; from cait_jax import cli; print('started', flush=True); "
        "cli._HUGE_PAGES = pathlib.Path(sys.argv[1]); cli.ask_for_huge_pages(); "
        "print(os.environ.get('GLIBC_TUNABLES'), 'jax' in sys.modules)"
    )
    command = [sys.executable, "-c", code, tmp_path / "enabled"]
    output = subprocess.check_output(command, cwd=ROOT, env={}, text=True, timeout=60).split()
    assert output[:-2] == ["started"] * (1 + restarts)
    assert output[-2:] == ["glibc.malloc.hugetlb=1" if restarts else "None", "False"]


def test_dry_run(launch):
    output, _ = launch(*run_flags({"mesh.fsdp": 2}), "--dry_run=16").communicate()
    assert "on 16 x cpu" in output
    assert "Memory per device" in output
    assert "FLOPs per step" in output
