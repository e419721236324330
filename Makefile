PYTHON ?= python3
BIN := .venv/bin
# Development pins torch, so that results repeat.
TORCH := torch==2.13.0
CORE := setup.py $(wildcard $(addprefix src/tensorferry/records/native/*.,c h pyx pxi pxd))
# Otherwise each process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs fuzz bench gpu-check

demo: .venv/.package
	$(BIN)/python examples/demo.py

# glibc then fills new memory with junk, so a test that reads unset values fails every time.
test: export MALLOC_PERTURB_ = 170
test: .venv/.development
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow and not shared" $(TEST_FLAGS)

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/windows
	$(BIN)/lint-imports

docs: .venv/.development
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs/site . build/site

fuzz: .venv/.development
	$(BIN)/python scripts/fuzz_records.py $(FUZZ_FLAGS)
	$(BIN)/python scripts/fuzz_readers.py $(FUZZ_FLAGS)

bench: .venv/.development
	status=0; for script in benchmarks/*.py; do $(BIN)/python $$script --write $(BENCH_FLAGS) || status=1; done; exit $$status

# This installs nothing, since the torch of .venv may have no CUDA, and a machine with a GPU no network.
DEVICE ?= cuda
CASES ?= $(wildcard $(addprefix ../shared/data/,trained-models more-formats op-graphs.tar.xz))
gpu-check:
	PYTHONPATH=src $(PYTHON) scripts/check_gpu.py --device $(DEVICE) $(CASES)

.venv/.package: pyproject.toml $(CORE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable .
	touch $@

# The demo runs without the record core, but the tests do not.
.venv/.development: export TENSORFERRY_REQUIRE_CORE = 1
.venv/.development: .venv/.package requirements-dev.txt
	$(BIN)/pip install --quiet $(TORCH) --editable ".[all]" --requirement requirements-dev.txt
	touch $@
