# Every target sets up .venv first, from the lock. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup quickstart test lint oracle notebooks lock

setup: .venv/installed

quickstart: setup
	$(BIN)/python main.py --config=configs/quickstart.py

test: setup
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The checks against timm and the Hub. They need the network, and 6 GB for PyTorch.
oracle: .venv-oracle/installed
	.venv-oracle/bin/python -m pytest -q -o addopts=--import-mode=importlib tests/oracle

# Reruns the notebooks in full and stores their outputs. One downloads DeiT-T.
notebooks: setup
	$(BIN)/python -m experiments.notebooks.execute

lock:
	UV_PYTHON_DOWNLOADS=never uv pip compile --universal --no-header --no-annotate --quiet \
		--python-version 3.11 --extra dev pyproject.toml -o requirements.txt

.venv-oracle/installed: EXTRA := torch torchvision timm
%/installed: requirements.txt
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info[:2] <= (3, 13) or sys.exit(\
		"cait-jax needs Python 3.11 to 3.13. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --disable-pip-version-check -r requirements.txt $(EXTRA)
	$*/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --editable .
	touch $@
