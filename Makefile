PYTHON ?= python3
BIN := .venv/bin
LOWEST_TESTS := tests/released tests/api/test_ask.py tests/media/images tests/media/video tests/viz \
	tests/sweep/datasets tests/sweep/views tests/notebook/test_magics.py tests/webui/test_tab.py

.PHONY: demo lab test test-lowest lint gpu-check

demo: .venv/.installed
	$(BIN)/workbench demo --out demo.html

lab: .venv/.installed-lab
	$(BIN)/jupyter lab notebooks

# One thread for each worker. Tests of threading set their own.
test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)

# A quick part of the suite that uses each dependency, at the lowest version that pyproject.toml allows.
# Older torch resizes with other rounding, so the logprobs that were recorded for a release are left out.
test-lowest: .venv-lowest/.installed
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest -q $(LOWEST_TESTS) -k 'not inspection and not only_what_it_lacks and not hugging_face' $(ARGS)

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

.venv-lowest/.installed: pyproject.toml .ci/lowest.py
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/python .ci/lowest.py > .venv-lowest/constraints.txt
	.venv-lowest/bin/python -m pip install -q --no-compile -c .venv-lowest/constraints.txt -e '.[datasets,decord,lab,server]' pytest torchvision qwen-vl-utils
	touch $@
