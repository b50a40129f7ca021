# Every target sets up .venv first, except gpu-check, gpu-tune, package-check and the wheels'.
PYTHON ?= python3
TORCH ?= torch==2.14.1
CPU_TORCH ?= torch==2.13.0
OLDEST_TORCH ?= torch==2.11.*
NEWEST_TORCH ?= torch
# Where the wheels' tools, Pythons and torches are kept between runs.
WHEEL_CACHE ?= build/wheels
WHEEL_PYTHON := $(WHEEL_CACHE)/tools/bin/python
# For gpu-check: the folder of its report, and its steps. With none named, it goes on in order.
REPORT ?= build/gpu-check
STEPS ?=
VENV := .venv
BIN := $(VENV)/bin
PIP := -m pip install --quiet --no-compile
PYTEST_ARGUMENTS := -m pytest -q -n auto --dist worksteal
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python $(PYTEST_ARGUMENTS)
SIMULATE := OMP_WAIT_POLICY=passive $(BIN)/python tools/simulate_gpu.py
TRY_SIMULATION := $(SIMULATE) -c "import torch; torch.ones(1, device='cuda').item()"
# pip compiles no bytecode here, so each import of torch would otherwise compile it afresh.
unexport PYTHONDONTWRITEBYTECODE
EXTENSION := fastnoise/_C.abi3.so

.PHONY: demo quick slow-tests test simulated-gpu simulated-test lint docs cpu-check matrix-check package-check
.PHONY: torch-check gpu-check gpu-tune
.PHONY: bench host-time instructions quality wheels linux-check aarch64-check windows-check

demo: $(EXTENSION)
	$(BIN)/python examples/demo.py

# The linters, and the fast tests of every part.
quick: $(EXTENSION) $(VENV)/quick lint
	$(PYTEST) --quick

# Measures which tests are too slow for that, and lists them in tests/slow.txt.
slow-tests: $(EXTENSION) $(VENV)/quick
	$(PYTEST) --quick --measure

test: $(EXTENSION) $(VENV)/test build/nvrtc12
	$(PYTEST) -m "not (gpu or cross or matrix)"
	if $(TRY_SIMULATION); then $(MAKE) --no-print-directory simulated-test; else $(PYTEST) -m gpu; fi

# Builds the simulated GPU, and fails where it cannot run.
simulated-gpu: $(EXTENSION) $(VENV)/test
	$(TRY_SIMULATION)

# The GPU tests on the simulated GPU. Those of the kernels themselves have them interpreted.
simulated-test: $(EXTENSION) $(VENV)/test
	$(SIMULATE) --fast $(PYTEST_ARGUMENTS) -m "gpu and not kernels"
	$(SIMULATE) $(PYTEST_ARGUMENTS) -m kernels

lint: $(VENV)/lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(EXTENSION) $(VENV)/docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

# NEON under qemu, AVX-512 through SIMDe, clang, and the sanitizers. .ci/run lists Debian's packages.
cpu-check: $(EXTENSION) $(VENV)/test
	$(PYTEST) -m cross

# Every kernel on every GPU target. For most targets, `make test` takes only some.
matrix-check: $(EXTENSION) $(VENV)/test build/nvrtc12
	$(PYTEST) -m "matrix or not cross" tests/backends/test_targets.py tests/backends/test_flash.py
	$(PYTEST) -m matrix tests/benchmarks/test_instructions.py
	$(SIMULATE) -m benchmarks.tune --rehearse

# A wheel, an sdist and a git URL of the last commit, each beside an older torch.
package-check:
	$(PYTHON) tools/package_check.py "$(CPU_TORCH)"

# The sdist and four wheels, built and audited in dist/.
wheels: $(WHEEL_CACHE)/tools/ready
	$(WHEEL_PYTHON) -m tools.wheels.build $(WHEEL_CACHE)
	$(WHEEL_PYTHON) -m tools.wheels.audit

# Each installs one of them and tests it. They need micromamba, and the last two qemu and Wine.
linux-check aarch64-check windows-check: %-check: wheels
	$(WHEEL_PYTHON) -m tools.wheels.check $(WHEEL_CACHE) $* "$(TORCH)" $(TESTS)

$(WHEEL_CACHE)/tools/ready: tools/wheels/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(WHEEL_PYTHON) $(PIP) --requirement $<
	touch $@

# The tests that touch torch, on the oldest release supported and on the newest, each with its own
# Triton. It downloads gigabytes. Of the interpreted kernels' tests it runs only Triton's answers.
torch-check: $(EXTENSION)
	$(call check-torch,oldest,$(OLDEST_TORCH))
	$(call check-torch,newest,$(NEWEST_TORCH))

define check-torch
$(PYTHON) -m venv $(VENV)-$1
$(VENV)-$1/bin/python $(PIP) --upgrade "$2" --editable ".[test]"
$(VENV)-$1/bin/python -m fastnoise info
$(VENV)-$1/bin/python examples/demo.py
$(subst $(VENV),$(VENV)-$1,$(PYTEST)) --ignore tests/tools --ignore tests/benchmarks \
  -m "not (gpu or cross or matrix)" -k "not every_variant"
$(subst $(VENV),$(VENV)-$1,$(SIMULATE)) --fast $(PYTEST_ARGUMENTS) -m "gpu and not kernels"
$(subst $(VENV),$(VENV)-$1,$(SIMULATE)) $(PYTEST_ARGUMENTS) -m kernels -k "triton and known_answers"
endef

# These two use the torch that $(PYTHON) has, and no network.
gpu-check:
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) tools/gpu_check.py --report "$(REPORT)" $(STEPS)

gpu-tune:
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m benchmarks.tune

bench: $(EXTENSION) $(VENV)/test $(VENV)/peers
	mkdir -p build && rm -f build/timings.jsonl
	$(BIN)/python -m pytest -q benchmarks --benchmark-quiet --timings=build/timings.jsonl
	$(BIN)/python -m benchmarks.report build/timings.jsonl

# The host's side of small CUDA draws, on the simulated GPU.
host-time: $(EXTENSION) $(VENV)/test
	$(SIMULATE) -m benchmarks.host

instructions: $(EXTENSION) $(VENV)/test
	$(BIN)/python -m benchmarks.instructions

quality: $(EXTENSION) $(VENV)/test
	$(BIN)/python -m benchmarks.quality

$(VENV)/base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP) "$(TORCH)" "setuptools>=77" --editable .
	touch $@

$(VENV)/quick $(VENV)/test $(VENV)/lint $(VENV)/docs $(VENV)/peers: $(VENV)/base
	$(BIN)/python $(PIP) --no-build-isolation "$(TORCH)" --editable ".[$(@F)]"
	touch $@

# All that .ci/run needs, in one installation.
$(VENV)/all: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP) "$(TORCH)" "setuptools>=77" --editable ".[test,lint,docs]"
	touch $@ $(VENV)/base $(VENV)/quick $(VENV)/test $(VENV)/lint $(VENV)/docs

$(EXTENSION): setup.py $(shell find csrc -name '*.cpp' -o -name '*.h') | $(VENV)/base
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

# CUDA 13 dropped sm_50 and sm_61. This older NVRTC stays apart from torch's.
build/nvrtc12: | $(VENV)/base
	$(if $(filter Linux,$(shell uname)),$(BIN)/python $(PIP) --no-deps --target $@ "nvidia-cuda-nvrtc-cu12==12.9.*",mkdir -p $@)
