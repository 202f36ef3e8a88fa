PYTHON ?= python3
BIN := .venv/bin
KERNELS := CMakeLists.txt $(wildcard jaxboost/kernels/cpu/*) jaxboost/kernels/cuda/launcher.cc
GPU := build/gpu

.PHONY: demo test lint bench asan emulate gpu

demo: .venv/has-plot
	$(BIN)/python examples/demo.py

test: .venv/has-test
	$(BIN)/python -m pytest -n auto --dist worksteal -q

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/has-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

# The kernels' property tests, on a copy of the package whose kernels are built with AddressSanitizer.
asan: .venv/has-test
	$(BIN)/pip install -q --no-deps --upgrade --target build/asan -Ccmake.define.JAXBOOST_ASAN=ON .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONPATH="build/asan:$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')" \
	$(BIN)/python -S -m pytest -q -s tests/kernels/test_twins.py -k cpu

# Every test of the CUDA source that needs no GPU, those too slow for `make test` included.
emulate: .venv/has-test
	$(BIN)/python -m pytest -n auto --dist worksteal -q tests/kernels -m "not gpu"

# Everything that needs an NVIDIA GPU. Under memcheck each buffer is allocated apart, so that overruns show.
gpu: $(GPU)/ready
	$(GPU)/bin/python -c "import jax; print(jax.devices('cuda'))"
	$(GPU)/bin/python -m pytest -q tests/kernels -m gpu
	XLA_PYTHON_CLIENT_ALLOCATOR=platform $(GPU)/lib/python3*/site-packages/nvidia/cu13/bin/compute-sanitizer \
	--tool memcheck --error-exitcode 1 --report-api-errors no $(GPU)/bin/python -m pytest -q tests/kernels -m gpu
	$(GPU)/bin/python -m benchmarks.gpu $(ARGS)

$(GPU)/ready: pyproject.toml $(KERNELS)
	$(PYTHON) -m venv $(GPU)
	$(GPU)/bin/python -m pip install -q -e ".[gpu-bench]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

# An editable install with one extra; it is made again when the kernels or the dependencies change.
.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml $(KERNELS) | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
