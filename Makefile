# Each target sets up what it needs. Only Python 3.11 or later has to be there.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
REGISTRY := $(BIN)/docker-registry
UNIT := tests/unit tests/simulation tests/compat tests/docs/test_pages.py

.PHONY: demo test test-unit test-slow test-slurm test-docs test-faults test-simulation test-soak test-vm test-gpu test-gpu-jobs lint bench docs lab-tools clean

demo: $(VENV)/installed
	$(BIN)/hpcdeploy apply inventories/local.yaml

# Needs no root, no network and no lab. Where Python may not write bytecode, each command that
# a test starts would compile the package again.
test-unit: $(VENV)/installed-dev
	$(BIN)/python -m compileall -q hpcdeploy
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 -m "not slow" $(UNIT)

test: test-unit lab-tools $(REGISTRY)
	$(BIN)/pytest -m "not slow and not faults and not soak" tests/install tests/lab

test-slow: $(VENV)/installed-dev lab-tools $(REGISTRY)
	$(BIN)/pytest -m slow

# `make test-slurm RELEASES=26.05` runs one.
RELEASES ?= 22.05 24.11 26.05
SLURM_SUITES := $(patsubst %,tests/lab/test_%.py,slurm_releases slurm_text rollout accounting people healing)
test-slurm: $(VENV)/installed-dev lab-tools
	@status=0; for release in $(RELEASES); do LAB_SLURM=$$release $(BIN)/pytest -m slow $(SLURM_SUITES) || status=1; done; \
	exit $$status

test-docs: $(VENV)/installed-dev lab-tools $(REGISTRY)
	$(BIN)/pytest -m docs

test-faults: $(VENV)/installed-dev lab-tools
	$(BIN)/pytest tests/lab/test_faults.py

SEEDS ?= 0-9999
test-simulation: $(VENV)/installed-dev
	SEEDS=$(SEEDS) $(BIN)/pytest --numprocesses auto tests/simulation

test-soak: $(VENV)/installed-dev lab-tools
	$(BIN)/pytest -s tests/lab/test_soak.py

test-vm: VM := True
test-vm: $(VENV)/installed-dev lab-tools
	$(BIN)/pytest -m vm

# Needs no network where PYTHON has hpcdeploy's dependencies, pytest and CUDA PyTorch already.
test-gpu:
	$(PYTHON) -m pytest -m gpu tests/gpu/test_real_gpus.py

# The same, and py-spy.
test-gpu-jobs:
	$(PYTHON) -m pytest -m gpu tests/gpu/test_real_jobs.py

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

# `make bench ONLY=locking` runs one.
ONLY ?= [a-z]*
bench: $(VENV)/installed-dev lab-tools
	@status=0; for benchmark in benchmarks/$(ONLY).py; do $(BIN)/python $$benchmark || status=1; done; exit $$status

docs: $(VENV)/installed
	$(BIN)/python docs/reference.py > docs/reference.md
	$(BIN)/python docs/check_table.py

# Other users cannot start a lab, and their runs skip its tests.
lab-tools: $(VENV)/installed
	@missing=$$($(BIN)/python -c 'from hpcdeploy.lab.machine import missing_packages; print(*missing_packages($(VM)))'); \
	if [ -n "$$missing" ] && [ "$$(id -u)" = 0 ]; then \
	  apt-get update -qq; DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends $$missing; \
	fi

# Unpacked and not installed, so that no service starts. The tests that need it also need root.
$(REGISTRY): | $(BIN)/pip
	@if [ "$$(id -u)" = 0 ]; then set -e; folder=$$(mktemp -d); chmod 777 $$folder; \
	  (cd $$folder; apt-get download -qq docker-registry || { apt-get update -qq; apt-get download -qq docker-registry; }); \
	  dpkg -x $$folder/*.deb $$folder; mv $$folder/usr/bin/docker-registry $@; rm -r $$folder; \
	fi

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/installed

clean:
	rm -rf $(VENV) build dist *.egg-info
