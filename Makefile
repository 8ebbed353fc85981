PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo lab test lint gpu-check

demo: .venv/.installed
	$(BIN)/workbench demo --out demo.html

lab: .venv/.installed-lab
	$(BIN)/jupyter lab notebooks

# One thread for each worker. Tests of threading set their own.
test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With the caller's own Python and packages: it installs nothing, and needs no network.
gpu-check:
	@PYTHONPATH="kernels$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m workbench doctor --gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-lab: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[lab,reference]'
	touch $@ .venv/.installed

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ .venv/.installed .venv/.installed-lab
