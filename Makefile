# Every target sets up what it needs, in .venv and build.
PYTHON ?= python3
VENV ?= .venv
BUILD := build/dev
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

PYTEST := python -m pytest -n auto --dist loadgroup
CXX_FILES := $(wildcard src/*/*.cpp src/*/*.h tests/cpp/*.cpp tests/cpp/*.h)

.PHONY: build demo test test-all test-cpp sanitize lint format bench wheel clean FORCE

build: $(VENV)/.installed
	@cmake --build $(BUILD) --target _XLAC
	@cmake --install $(BUILD) --prefix "$$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')" >/dev/null

# make demo TEXT=my-book.txt. The shell reads the name from the environment, so that any name is safe.
demo: export DEMO_TEXT := $(value TEXT)
unexport TEXT
demo: build $(VENV)/.group-demo
	@python examples/train_gpt.py $${DEMO_TEXT:+--} $${DEMO_TEXT:+"$$DEMO_TEXT"}

test: build $(VENV)/.group-test
	$(PYTEST) -m "not slow"

test-all: build $(VENV)/.group-test test-cpp
	$(PYTEST)

test-cpp: $(VENV)/.installed
	cmake -B $(BUILD) -S . -DLAZULI_CPP_TESTS=ON >/dev/null
	cmake --build $(BUILD) --target cpp_tests
	$(BUILD)/tests/cpp/cpp_tests --gtest_brief=1

# A build of its own. -S keeps Python from finding the editable install, and Python itself never frees all
# that it allocates, so only the C++ tests look for leaks.
sanitize: SANITIZED := $(abspath build/sanitize)
sanitize: export UBSAN_OPTIONS := print_stacktrace=1
sanitize: $(VENV)/.group-build $(VENV)/.group-test
	cmake -B $(SANITIZED) -S . -G Ninja -DPython_EXECUTABLE=$(BIN)/python -DLAZULI_CPP_TESTS=ON \
	  -DCMAKE_CXX_FLAGS="-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" >/dev/null
	cmake --build $(SANITIZED)
	$(SANITIZED)/tests/cpp/cpp_tests --gtest_brief=1
	rm -rf $(SANITIZED)/site && cp -r python $(SANITIZED)/site
	cmake --install $(SANITIZED) --prefix $(SANITIZED)/site >/dev/null
	PYTHONPATH="$(SANITIZED)/site:$$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')" \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 python -S -m pytest -m "not slow" --capture=sys tests/test_views.py

lint: $(VENV)/.installed $(VENV)/.group-test $(VENV)/.group-lint
	ruff check
	ruff format --check
	mypy
	@clang-format --dry-run --Werror $(CXX_FILES)
	python .ci/tidy_changed.py $(BUILD)

format: $(VENV)/.group-lint
	@ruff check --fix-only --quiet
	ruff format --quiet
	@clang-format -i $(CXX_FILES)

bench: build $(VENV)/.group-test
	python benchmarks/training.py
	python benchmarks/overhead.py
	python benchmarks/replicas.py

wheel: $(VENV)/.installed
	pip wheel --no-build-isolation --no-deps --wheel-dir dist --config-settings build-dir=$(BUILD) .

clean:
	rm -rf build dist

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	@touch $@

$(VENV)/.group-%: pyproject.toml $(VENV)/.created
	$(BIN)/pip install --quiet --group $*
	@touch $@

# Again if the build folder is gone.
$(VENV)/.installed: $(VENV)/.group-build $(if $(wildcard $(BUILD)/build.ninja),,FORCE)
	@echo "Building Lazuli, which takes a few minutes the first time"
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable . --config-settings build-dir=$(BUILD) \
	  --config-settings cmake.define.LAZULI_WERROR=$(if $(CI),ON,OFF)
	@touch $@

.PRECIOUS: $(VENV)/.group-%
