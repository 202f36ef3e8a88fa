PYTHON ?= python3
BIN := .venv/bin
KERNELS := CMakeLists.txt $(wildcard jaxboost/kernels/cpu/*) jaxboost/kernels/cuda/launcher.cc
GPU := build/gpu
LAUNCHES := build/launches
NEWEST := build/newest
ASAN := build/asan
PYTEST := -m pytest -n auto --dist worksteal -q

# The tests that check values against an oracle, of the default method, and at kinks.
VALUE_TESTS := tests/methods/test_textbook.py tests/methods/test_auto.py tests/core \
	tests/losses/test_tracing.py
# These depend on details of JAX that may change.
JAX_DETAIL_TESTS := tests/model/test_serving.py
KERNEL_TESTS := tests/kernels/test_twins.py tests/kernels/test_host.py -k "cpu or host"

.PHONY: demo test optimised newest lint docs bench dist asan emulate nvrtc launches gpu gpu-setup

demo: .venv/has-plot
	$(BIN)/python examples/demo.py

test: .venv/has-test
	$(BIN)/python $(PYTEST)

# `make test` turns XLA's optimisations off to save time. These run the code that users run.
optimised: .venv/has-test
	JAX_DISABLE_MOST_OPTIMIZATIONS=0 $(BIN)/python $(PYTEST) $(VALUE_TESTS)

newest: $(NEWEST)/ready
	$(NEWEST)/bin/python -m pip install -q --upgrade jax jaxlib
	$(NEWEST)/bin/python -c "import jax, sys; print('JAX', jax.__version__, 'on', sys.version)"
	JAX_DISABLE_MOST_OPTIMIZATIONS=0 $(NEWEST)/bin/python $(PYTEST) $(VALUE_TESTS) $(JAX_DETAIL_TESTS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The API reference, in build/api.
docs: .venv/has-docs
	$(BIN)/python docs/reference.py

bench: .venv/has-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

# An sdist, and a manylinux wheel built from it, in dist/. The wheel needs this machine's glibc or
# a newer one; cibuildwheel makes wheels for older systems and for macOS.
dist: .venv/has-dist
	rm -rf dist build/dist
	$(BIN)/python -m build --outdir build/dist
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist
	$(BIN)/twine check --strict dist/*

# The kernels' tests, on a copy of the package that is built with AddressSanitizer. They run from
# that copy's folder, and with -S, so that neither the sources nor the editable install hide it.
ASAN_PYTHON = cd $(ASAN) && ASAN_OPTIONS=detect_leaks=0 \
	PYTHONPATH="$$($(abspath $(BIN))/python -c 'import site; print(site.getsitepackages()[0])')" \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	$(abspath $(BIN))/python -S
asan: .venv/has-test
	rm -rf $(ASAN)
	$(BIN)/python -m pip install -q --no-deps --target $(ASAN) -Ccmake.define.JAXBOOST_ASAN=ON .
	cp -r pyproject.toml tests $(ASAN)
	$(ASAN_PYTHON) -c "from jaxboost.kernels.library import load_library; load_library().__asan_init"
	$(ASAN_PYTHON) -m pytest -q -s $(KERNEL_TESTS)
	export JAXBOOST_NO_AVX512=1; $(ASAN_PYTHON) -m pytest -q -s tests/kernels/test_host.py

# Every test of the CUDA source that needs no GPU, those too slow for `make test` included.
emulate: .venv/has-test
	$(BIN)/python $(PYTEST) tests/kernels -m "not gpu"

# The tests that need NVIDIA's bindings and NVRTC, but no GPU (Linux).
nvrtc: .venv/has-test .venv/has-nvrtc
	$(BIN)/python -c "from jaxboost.kernels.cuda import nvrtc; print('NVRTC', nvrtc.major_version())"
	$(BIN)/python -m pytest -q tests/kernels/test_cuda.py -m nvrtc

# Counts a round's launches and waits on an H100, which need not be there. It has its own
# environment, since JAX's CUDA plugin complains wherever it finds no GPU.
launches: $(LAUNCHES)/ready
	$(LAUNCHES)/bin/python -m benchmarks.launches $(ARGS)

# Everything that needs an NVIDIA GPU. It installs what it needs, unless OFFLINE=1: then it uses
# $(PYTHON)'s environment as it is, on a copy of the package that $(CXX) builds.
ifdef OFFLINE
GPU_ROOT := $(GPU)-offline
GPU_PYTHON := $(shell $(PYTHON) -c "import sys; print(sys.executable)")
SANITIZER ?= compute-sanitizer
GPU_CXX = $(CXX) -std=c++17 -O3 -DNDEBUG -shared -fPIC -Wno-psabi -ffp-contract=off \
	-isystem "$$($(GPU_PYTHON) -c 'import jax; print(jax.ffi.include_dir())')"
gpu-setup:
	rm -rf $(GPU_ROOT) && mkdir -p $(GPU_ROOT)
	cp -r jaxboost benchmarks tests pyproject.toml $(GPU_ROOT)
	$(GPU_CXX) jaxboost/kernels/cpu/*.cc -o $(GPU_ROOT)/jaxboost/kernels/_cpu.so
	$(GPU_CXX) jaxboost/kernels/cuda/launcher.cc -o $(GPU_ROOT)/jaxboost/kernels/_launcher.so
else
GPU_ROOT := .
GPU_PYTHON := $(GPU)/bin/python
SANITIZER ?= $(GPU)/lib/python3*/site-packages/nvidia/cu13/bin/compute-sanitizer
gpu-setup: $(GPU)/ready
endif
GPU_TESTS = $(GPU_PYTHON) $(PYTEST) --maxprocesses 8 tests/kernels -m gpu
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
# Each buffer is allocated apart, so that overruns show.
SANITIZE = XLA_PYTHON_CLIENT_ALLOCATOR=platform $(SANITIZER) --error-exitcode 1
gpu: gpu-setup
	cd $(GPU_ROOT) && $(GPU_PYTHON) -c "import jax; print(jax.devices('cuda'))"
	cd $(GPU_ROOT) && $(GPU_TESTS)
	cd $(GPU_ROOT) && $(SANITIZE) --tool memcheck --report-api-errors no $(GPU_TESTS)
	cd $(GPU_ROOT) && $(SANITIZE) --tool racecheck $(GPU_TESTS) -k "test_twins or test_cuda"
	cd $(GPU_ROOT) && $(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

$(NEWEST)/ready: pyproject.toml $(KERNELS)
	python=$$(.ci/new-python $(CURDIR)/build/python) && "$$python" -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install -q -e ".[test]"
	touch $@

$(GPU)/ready: pyproject.toml $(KERNELS)
	$(PYTHON) -m venv $(GPU)
	$(GPU)/bin/python -m pip install -q -e ".[gpu-bench]"
	touch $@

$(LAUNCHES)/ready: pyproject.toml $(KERNELS)
	$(PYTHON) -m venv $(LAUNCHES)
	$(LAUNCHES)/bin/python -m pip install -q -e ".[launches]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

# An editable install with one extra; it is made again when the kernels or the dependencies change.
.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml $(KERNELS) | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
