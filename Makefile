# Each target makes the environment that it needs, and rebuilds it when the native sources change.

PYTHON ?= python3
NATIVE := $(wildcard kvflow/_native/*.p[yx][xid]) $(shell find kvflow/_native/*/ -name '*.h' -o -name '*.cpp' -o -name '*.inc')
BUILD := pyproject.toml setup.cfg $(NATIVE)
CPP := $(filter-out %/binding.cpp,$(shell find benchmarks kvflow tests -name '*.[ch]' -o -name '*.cpp'))
# Tests spend much of their time waiting, so even two cores have room for three.
SIDE_BY_SIDE := --numprocesses 3 --dist worksteal
# The emulated guest needs the cores to itself.
GUEST := tests/backends/rdma/test_guest.py
# What `test-python` runs: the tests that need no more than the engine.
TESTS ?= $(addprefix tests/,blocking cli control engine limits memory metrics util)

.PHONY: demo test test-all test-heavy test-wheel test-installs test-python test-oldest test-rdma test-chaos test-mutants test-vllm test-vllm-slow lint format bench
.PHONY: test-sglang test-sglang-slow test-sanitizers test-sanitizers-all fuzz ptx test-deploy test-deploy-slow

demo: .venv-demo/ready
	.venv-demo/bin/kvflow demo

test: .venv/ready
	.venv/bin/python -m pytest $(SIDE_BY_SIDE)

test-all: test test-heavy test-sanitizers test-wheel test-vllm test-sglang

test-heavy: .venv/ready
	.venv/bin/python -m pytest -m heavy $(SIDE_BY_SIDE) --ignore $(GUEST) --ignore tests/packaging
	.venv/bin/python -m pytest -m heavy $(GUEST)

test-wheel: .venv/ready
	.venv/bin/python -m pytest -m heavy tests/packaging

test-installs: .venv/ready
	.venv/bin/python -m pytest -m heavy tests/packaging/test_wheel.py tests/packaging/from_source.py

# Installs a wheel for $(PYTHON), with no torch. The safe path keeps the checkout's own build out of sight.
test-python:
	$(PYTHON) -m venv --clear .venv-python
	.venv-python/bin/pip install --quiet build
	.venv-python/bin/python -m build --outdir .venv-python . > .venv-python/build.log
	.venv-python/bin/pip install --quiet "$$(echo .venv-python/*.whl)[test-engine]" $(PINS)
	PYTHONSAFEPATH=1 .venv-python/bin/pytest $(SIDE_BY_SIDE) -m "not heavy and not torch" $(TESTS)

test-oldest: PINS = $(shell sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\(.*\)".*/\1==\2/p' pyproject.toml)
test-oldest: test-python

test-sanitizers: .venv/ready
	PYTHONPATH=tests .venv/bin/python -m sanitizers --brief

test-sanitizers-all: .venv/ready
	PYTHONPATH=tests .venv/bin/python -m sanitizers

fuzz: FUZZ_SECONDS ?= 600
fuzz: .venv/ready
	PYTHONPATH=tests .venv/bin/python -m fuzz --seconds $(FUZZ_SECONDS) $(TARGETS)

test-rdma: .venv/ready
	tests/backends/rdma/vm --mem 6144 --timeout 0 .venv/bin/python -m pytest --rdma --timeout 900

test-chaos: .venv/ready
	.venv/bin/python -m tests.chaos --path every-stand-in --transfers 1000000 --faults 1000 --rounds 10

test-mutants: .venv/ready
	.venv/bin/python -m tests.chaos.mutants

test-vllm: .venv/ready
	.venv/bin/python -m pytest tests/integrations/vllm/live

test-vllm-slow: .venv/ready
	.venv/bin/python -m pytest tests/integrations/vllm/slow

test-sglang: .venv/ready
	.venv/bin/python -m pytest tests/integrations/sglang/live

test-sglang-slow: .venv/ready
	.venv/bin/python -m pytest tests/integrations/sglang/slow

test-deploy: .venv/ready
	.venv/bin/python -m tests.deploy tests/deploy

test-deploy-slow: .venv/ready
	.venv/bin/python -m tests.deploy -m heavy tests/deploy
	.venv/bin/python -m pytest tests/deploy/image.py

lint: .venv/ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/clang-format --dry-run --Werror $(CPP)
	.venv/bin/mypy
	.venv/bin/python -m mypy.stubtest --allowlist kvflow/_native/stubtest.txt kvflow._native.binding

format: .venv/ready
	.venv/bin/ruff check --fix-only
	.venv/bin/ruff format
	.venv/bin/clang-format -i $(CPP)

# After a change to the CUDA kernel. A test compares the result with its source.
ptx:
	$(PYTHON) -m pip install --quiet --no-deps --upgrade --target build/nvrtc nvidia-cuda-nvrtc-cu12==12.9.86
	$(PYTHON) tools/make_ptx.py build/nvrtc/nvidia/cuda_nvrtc/lib/libnvrtc.so.12 > build/kernel.ptx.inc
	mv build/kernel.ptx.inc kvflow/_native/device/cuda/

bench: .venv/ready
	.venv/bin/python -m benchmarks

.venv-demo/ready: $(BUILD)
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/ready: $(BUILD)
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable '.[test,lint]'
	touch $@
