# Each target but test-gpu first sets up .venv, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test test-slow test-gpu lint docs bench install

demo: $(READY)  ## Train APPO on CartPole, over Ray actors, to a return of 450.
	$(BIN)/flowrl train appo --env CartPole-v1 --stop-return 450 --stop-env-steps 2000000

test: $(READY)  ## Run the tests, the docstring examples and the manual's examples.
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-slow: $(READY)  ## Run the long learning and endurance tests.
	$(BIN)/pytest -m slow

# A machine with GPUs may have no network, so this installs nothing. It uses PYTHON if given, or else .venv if made.
GPU_PYTHON := $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON))

test-gpu:  ## Run the tests that only a GPU can answer, from the working tree. It needs neither Ray nor a network.
	PYTHONPATH="$(CURDIR):$(CURDIR)/plans$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON) -m pytest tests/gpu --gpu -m "" -rs \
		-W "ignore:Unknown config option:pytest.PytestConfigWarning"

lint: $(READY)  ## Check style, types and the direction of imports.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)  ## Build the manual into site/.
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: $(READY)  ## Set up the peers, run them and flowrl in turn, and write the table and the chart.
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python benchmarks/throughput.py
	$(BIN)/python benchmarks/offline/speed.py
	$(BIN)/python benchmarks/offline/opening.py

install: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "flowrl needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
