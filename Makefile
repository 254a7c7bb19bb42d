# Every target sets up the virtual environment that it needs. ARGS goes to the command: make test ARGS="-k lora -x"

PYTHON ?= python3
VENV ?= .venv
FLOOR_VENV ?= .venv-floor
NEWEST_VENV ?= .venv-newest
# pip's default torch for Linux is a CUDA build of several gigabytes. For the CPU build:
#   make test TORCH_INDEX=https://download.pytorch.org/whl/cpu
TORCH_INDEX ?=
PIP_FLAGS ?=
ARGS ?=

BIN := $(VENV)/bin
READY := $(VENV)/.installed
BITSANDBYTES := $(VENV)/bitsandbytes
RESUMERS := $(VENV)/resumers
TEST_TOOLS := filelock hypothesis pillow pytest
SHELL_SCRIPTS := .ci/run $(wildcard launch/*.sh launch/*.sbatch launch/*.slurm launch/*/*.sh launch/*/*.sbatch)

.PHONY: test test-slow test-slurm test-seaweedfs test-trainers lint format demo fuzz sweep bench test-gpu test-interop install
.PHONY: test-versions test-floor test-newest test-beside-4.57 test-beside-5.6

test: $(READY)
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

test-slow: $(BITSANDBYTES)/.installed
	PYTHONPATH=$(abspath $(BITSANDBYTES)) $(BIN)/python -m pytest -m slow $(ARGS)

# These two start real servers on loopback. The first needs root, slurm-wlm and munge, and the second SeaweedFS's `weed`.
test-slurm: $(READY)
	$(BIN)/python -m pytest -rs tests/launch/test_slurm.py $(ARGS)

test-seaweedfs: $(READY)
	$(BIN)/python -m pytest -rs tests/storage/test_seaweedfs.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/shellcheck $(SHELL_SCRIPTS)

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# The walkthrough in docs/walkthrough.md.
demo: $(VENV)/.demo-installed
	$(BIN)/python -m examples.demo $(ARGS)

fuzz: $(READY)
	HYPOTHESIS_PROFILE=long $(BIN)/python -m pytest -m fuzz $(ARGS)

sweep: $(READY)
	$(BIN)/python -m tests.sweep $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks.run $(ARGS)

# Saves tiny models with the real trainers on CPU ranks, and converts and resumes them.
test-trainers: $(RESUMERS)/.installed
	$(BIN)/python -m tests.key_mappings.trainers .trainers/packages .trainers/saves
	$(BIN)/python -m tests.formats.deepspeed_saves .trainers/packages .trainers/saves
	TRAINER_SAVES=.trainers/saves $(BIN)/python -m pytest tests/key_mappings/test_real_saves.py tests/formats/test_zero.py $(ARGS)
	PYTHONPATH=$(abspath $(RESUMERS)) $(BIN)/python -m pytest tests/resume/test_real_trainers.py $(ARGS)

# Trains, converts, loads and resumes on one GPU, and then times each --device. It fails where there is no GPU.
test-gpu: $(BITSANDBYTES)/.installed
	$(BIN)/python -c "import torch; print(torch.cuda.get_device_name())"
	PYTHONPATH=$(abspath $(BITSANDBYTES)) $(BIN)/python -m pytest -m gpu $(ARGS)
	$(BIN)/python -m benchmarks.run --only devices --shape pythia-410m --cache warm

# These tests download a real model, which the others are kept from doing.
test-interop: $(READY)
	HF_HUB_OFFLINE=0 $(BIN)/python -m pytest tests/interop $(ARGS)

# The same tests under the oldest libraries, two sets that trainers pin, and the newest.
test-versions: test-floor test-beside-4.57 test-beside-5.6 $(READY)
	$(BIN)/python -m pytest tests/versions $(ARGS)

# This needs Python 3.10 or 3.11: make test-floor PYTHON=python3.10
test-floor: $(FLOOR_VENV)/.installed
	$(FLOOR_VENV)/bin/python -m pytest tests/versions $(ARGS)

# What the README's `pip install .` gets today: the newest torch, which on Linux is a CUDA build of several gigabytes.
# The checkpoints are trained under it too, so none may come from a cache.
test-newest:
	test -x $(NEWEST_VENV)/bin/python || $(PYTHON) -m venv $(NEWEST_VENV)
	$(NEWEST_VENV)/bin/python -m pip install --quiet $(PIP_FLAGS) --upgrade --upgrade-strategy eager . $(TEST_TOOLS)
	env -u FSDP_CONVERT_TEST_CACHE $(NEWEST_VENV)/bin/python -m pytest $(or $(ARGS),tests/versions)

# The older libraries lie in a folder that comes first on the path, and share the environment's torch.
# The pytest plugins of the libraries that they hide cannot be imported.
test-beside-4.57 test-beside-5.6: test-beside-%: $(READY) $(VENV)/beside-%/.installed
	PYTHONPATH=$(abspath $(VENV)/beside-$*) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest tests/versions $(ARGS)

install: $(READY)

$(READY): constraints.txt pyproject.toml
	$(call install_environment,'.[dev]')

$(VENV)/.demo-installed: examples/requirements.txt $(READY)
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --requirement $<
	touch $@

$(FLOOR_VENV)/.installed: constraints-floor.txt pyproject.toml
	$(call install_environment,. $(TEST_TOOLS))

$(VENV)/beside-%/.installed: tests/versions/beside-%.txt | $(READY)
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(@D) --requirement $<
	touch $@

# These lie apart, since PEFT and accelerate behave differently once they can be imported.
$(BITSANDBYTES)/.installed: tests/devices/requirements.txt
$(RESUMERS)/.installed: tests/resume/requirements.txt
$(BITSANDBYTES)/.installed $(RESUMERS)/.installed: | $(READY)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) --requirement $^
	touch $@

# torch goes first and alone, so that TORCH_INDEX serves nothing else and no other package chooses its version.
define install_environment
test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
$(@D)/bin/python -m pip install --quiet $(PIP_FLAGS) $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) $(shell grep '^torch==' $<)
$(@D)/bin/python -m pip install --quiet $(PIP_FLAGS) --constraint $< --editable $(1)
touch $@
endef
