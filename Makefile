PYTHON ?= python3
VENV := .venv
PY := $(VENV)/bin/python
# A command to run the others through, such as a network sandbox. Installs run outside it.
WRAP ?=
ARGS ?=

# The image. ACCELERATOR is cpu or cuda; an empty BASE_IMAGE keeps the Dockerfile's.
ACCELERATOR ?= cpu
IMAGE ?= rlops:0.1.0$(if $(filter cuda,$(ACCELERATOR)),-cuda)
BASE_IMAGE ?=
BUILD_OPTIONS ?=
ENGINE ?= $(shell docker info >/dev/null 2>&1 && echo docker || command -v podman)

.PHONY: install train test test-cluster test-kind lint bench mlflow-ui image
.PHONY: cluster-up cluster-status cluster-down

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(VENV)/.bench: $(VENV)/.installed
	$(PY) -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@

train: install
	$(WRAP) $(PY) -m rlops.launch env=batched parallel=workers $(ARGS)

test: install
	$(WRAP) $(PY) -m pytest -m 'not cluster' --numprocesses=2 --dist=loadfile $(ARGS)

test-cluster: install
	$(WRAP) $(PY) -m pytest -m cluster --durations=15 $(ARGS)

test-kind: install
	$(PY) -m pytest tests/backends/kind_check.py $(ARGS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.bench
	$(WRAP) $(PY) -m benchmarks $(ARGS)

mlflow-ui: install
	$(WRAP) $(PY) -m rlops.tracking ui $(ARGS)

image:
	@test -n "$(ENGINE)" || { echo "make image needs a running Docker, or Podman." >&2; exit 2; }
	$(ENGINE) build --file docker/Dockerfile --tag $(IMAGE) --build-arg ACCELERATOR=$(ACCELERATOR) \
		$(if $(BASE_IMAGE),--build-arg BASE_IMAGE=$(BASE_IMAGE)) $(BUILD_OPTIONS) .

# A variable given on make's command line, as an option. The shell reads it, so its text stays text.
option = $(if $(filter command line,$(origin $(1))),--$(2)="$$$(1)")

cluster-up: install
	@$(WRAP) $(PY) -m rlops.cluster up $(call option,TARGET,target) $(call option,WAIT_S,wait-s) \
		$(call option,DASHBOARD_PORT,dashboard-port) $(call option,MLFLOW_PORT,mlflow-port) \
		$(call option,CPUS,cpus) $(call option,WORKERS,workers) $(call option,IMAGE,image) \
		$(call option,COMPOSE_OVERRIDE,compose-override) \
		$(call option,CONTEXT,context) $(call option,OVERLAY,overlay)

cluster-status cluster-down: install
	@$(WRAP) $(PY) -m rlops.cluster $(@:cluster-%=%)
