PYTHON ?= python3
VENV := .venv
PY := $(VENV)/bin/python
# A command to run the others through, such as a network sandbox. Installs run outside it.
WRAP ?=
ARGS ?=

# The build of PyTorch: cpu or cuda. Unless it is given, the image gets cpu, and .venv what suits this machine.
ACCELERATOR ?= cpu
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu

# The image. An empty BASE_IMAGE keeps the Dockerfile's.
IMAGE ?= rlops:0.2.0$(if $(filter cuda,$(ACCELERATOR)),-cuda)
BASE_IMAGE ?=
BUILD_OPTIONS ?=
ENGINE ?= $(shell docker info >/dev/null 2>&1 && echo docker || command -v podman)

.PHONY: install train test test-quick test-cluster test-gpu test-kind test-pods lint docs bench mlflow-ui image
.PHONY: cluster-up cluster-status cluster-down

install: $(VENV)/.installed

is_recent = $(1) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
wants_cuda = $(if $(filter file,$(origin ACCELERATOR)),nvidia-smi -L >/dev/null 2>&1,[ $(ACCELERATOR) = cuda ])
PIP_INSTALL := $(PY) -m pip install --constraint constraints.txt

$(VENV)/.installed: pyproject.toml constraints.txt
	@case "$(ACCELERATOR)" in cpu|cuda) ;; *) echo "ACCELERATOR=$(ACCELERATOR): choose cpu or cuda." >&2; exit 2;; esac
	@$(call is_recent,$(PY)) && $(PY) -m pip --version >/dev/null 2>&1 || { \
		$(call is_recent,$(PYTHON)) || { \
			echo "rlops needs Python 3.11 or later, and $(PYTHON) is $$($(PYTHON) --version 2>/dev/null || echo missing)." \
				"Name another, as in: make install PYTHON=python3.11" >&2; exit 2; }; \
		echo "Creating $(VENV)"; \
		$(PYTHON) -m venv --clear $(VENV) || { rm -rf $(VENV); exit 2; }; }
	@$(wants_cuda) || { \
		echo "Installing PyTorch's CPU build. For the CUDA build, remove $(VENV) and add ACCELERATOR=cuda."; \
		$(PIP_INSTALL) --no-deps --retries 0 --timeout 10 --index-url $(TORCH_CPU_INDEX) torch || \
		echo "No CPU build came from $(TORCH_CPU_INDEX), so pip's usual index supplies PyTorch."; }
	$(PIP_INSTALL) --editable '.[dev]'
	touch $@

$(VENV)/.bench: $(VENV)/.installed
	$(PIP_INSTALL) --editable '.[bench]'
	touch $@

train: install
	$(WRAP) $(PY) -m rlops launch env=batched $(ARGS)

# Three workers keep two cores busy, since many tests wait for a timeout or a process.
test: install
	$(WRAP) $(PY) -m pytest -m 'not cluster' --numprocesses=3 --dist=loadfile --no-loadscope-reorder $(ARGS)

test-quick: install
	$(WRAP) $(PY) -m pytest -m 'quick and not cluster' --numprocesses=2 --dist=loadfile $(ARGS)

test-cluster: install
	$(WRAP) $(PY) -m pytest -m cluster --numprocesses=2 --dist=loadfile --durations=15 $(ARGS)

test-gpu: install
	@$(PY) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || { \
		echo "make test-gpu needs a CUDA GPU, and PyTorch finds none. See docs/parallelism.md." >&2; exit 2; }
	$(WRAP) $(PY) -m pytest tests/gpu $(ARGS)

test-pods: install
	$(WRAP) $(PY) -m pytest tests/backends/kuberay/pods_check.py tests/backends/kuberay/operator_check.py $(ARGS)

test-kind: install
	$(PY) -m pytest tests/backends/kind_check.py $(ARGS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: install
	$(WRAP) $(PY) -m sphinx --fail-on-warning --fresh-env --quiet --conf-dir docs . build/docs
	@echo "Open build/docs/index.html"

bench: $(VENV)/.bench
	$(WRAP) $(PY) -m benchmarks $(ARGS)

mlflow-ui: install
	$(WRAP) $(PY) -m rlops tracking ui $(ARGS)

image:
	@test -n "$(ENGINE)" || { echo "make image needs a running Docker, or Podman." >&2; exit 2; }
	$(ENGINE) build --file docker/Dockerfile --tag $(IMAGE) --build-arg ACCELERATOR=$(ACCELERATOR) \
		$(if $(BASE_IMAGE),--build-arg BASE_IMAGE=$(BASE_IMAGE)) $(BUILD_OPTIONS) .

# A variable given on make's command line, as an option. The shell reads it, so its text stays text.
option = $(if $(filter command line,$(origin $(1))),--$(2)="$$$(1)")

cluster-up: install
	@$(WRAP) $(PY) -m rlops cluster up $(call option,TARGET,target) $(call option,WAIT_S,wait-s) \
		$(call option,DASHBOARD_PORT,dashboard-port) $(call option,MLFLOW_PORT,mlflow-port) \
		$(call option,CPUS,cpus) $(call option,WORKERS,workers) $(call option,IMAGE,image) \
		$(call option,COMPOSE_OVERRIDE,compose-override) \
		$(call option,CONTEXT,context) $(call option,OVERLAY,overlay) $(call option,GPU_IMAGE,gpu-image)

cluster-status cluster-down: install
	@$(WRAP) $(PY) -m rlops cluster $(@:cluster-%=%)
