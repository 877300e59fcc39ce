PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: .venv demo extras test test-slow lint

demo: .venv
	$(BIN)/python -m vgmt_jax.main --config=configs/vtlm.py

test: .venv
	$(BIN)/python -m pytest -n 2 --dist=loadfile -m "not slow"

test-slow: extras
	$(BIN)/python -m pytest -n 2 --dist=worksteal -m slow

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv: .venv/installed
extras: .venv/extras-installed .venv/cuda/installed

.venv/installed: requirements.txt pyproject.toml .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt -e .
	touch $@

.venv/extras-installed: .venv/installed requirements-extras.txt
	$(BIN)/python -m pip install --quiet -r requirements.txt -r requirements-extras.txt
	touch $@

# Not in site-packages, where the CUDA plugin would make JAX log an error on a machine with no GPU.
.venv/cuda/installed: .venv/installed requirements-h100.txt
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) -r requirements-h100.txt
	mkdir -p $(@D) && touch $@
