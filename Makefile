# Each target but test-gpu first sets up .venv, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test test-slow test-gpu lint docs bench install

demo: $(READY)  ## Train APPO on CartPole, over Ray actors, to a return of 450.
	$(BIN)/flowrl train appo --env CartPole-v1 --stop-return 450 --stop-env-steps 2000000

test: $(READY)  ## Run the tests, the docstring examples and the manual's examples.
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-slow: $(READY)  ## Run the long learning and endurance tests. After an interruption or a failure, it goes on.
	$(BIN)/pytest -m slow --resume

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

# Each finished step of bench leaves a file here, so that a later run of the same code begins with the next step.
MEASURED := flowrl plans benchmarks constraints.txt ':!benchmarks/results'
STEPS := .venv/bench-$(firstword $(shell (git ls-files -zco --exclude-standard $(MEASURED) | xargs -0 cat) 2>/dev/null | cksum))
WORKLOADS := ppo ppo-hopper ppo-jax ppo-minatar appo apex dqn sac appo-pong pong-sampler start-up first-update

.NOTPARALLEL:

bench: $(addprefix $(STEPS)/,$(WORKLOADS) offline-speed offline-opening)  ## Run flowrl and its peers, and write the tables.
	rm -r $(STEPS)

$(STEPS)/installed: | $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	@rm -rf .venv/bench-* && mkdir $(STEPS) && touch $@

$(addprefix $(STEPS)/,$(WORKLOADS)): $(STEPS)/%: | $(STEPS)/installed
	$(BIN)/python benchmarks/throughput.py --only $*
	@touch $@

$(STEPS)/offline-%: | $(STEPS)/installed
	$(BIN)/python benchmarks/offline/$*.py
	@touch $@

install: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "flowrl needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
