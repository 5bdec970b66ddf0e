# Every target sets up what it needs, in .venv and build; only the hardware checks take your own environment.
PYTHON ?= python3
# Another PyTorch, as in `make test TORCH=2.14`, gets an environment and a build of its own.
TORCH_REQUIREMENT := torch==$(if $(TORCH),$(TORCH).*,2.13.0)
VENV ?= $(if $(TORCH),build/venv-torch-$(TORCH),.venv)
BUILD := build/$(if $(TORCH),torch-$(TORCH),dev)
BIN := $(abspath $(VENV))/bin
CALLERS_PATH := $(PATH)
export PATH := $(BIN):$(PATH)
# The tests start hundreds of processes, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := python -m pytest -n auto --dist loadgroup
WITH_CUDA_COMPILER := PYTHONPATH="$(abspath $(VENV))/extra/cuda-compiler"
ON_ANY_PLUGIN := tests/operators tests/features tests/spmd tests/test_training.py tests/test_views.py
IN_ANY_MODE := tests/features $(addprefix tests/operators/test_,edge_cases.py faults.py random.py) \
  $(addprefix tests/test_,errors.py known_faults.py training.py views.py)
WITH_ANY_PADDING := tests/operators tests/test_training.py tests/test_views.py
ON_ANY_MESH := $(addprefix tests/spmd/test_,$(addsuffix .py,kernels_on_parts linear_algebra operators \
  partitioner_faults random_numbers random_programs shard_map sharded_training))
SHARE ?= 1/1
# The versions of PyTorch beside the default one. `make test-versions` runs all of `make test` on the first list.
OLDEST_AND_NEWEST := 2.11 2.16
BETWEEN := 2.12 2.14 2.15
CXX_FILES := $(shell find src tests -name '*.cpp' -o -name '*.h')

.PHONY: build demo plan test test-all test-cpp test-cuda-compile test-vendor test-replay test-padded test-processes \
  test-kernels test-docs test-wheel test-versions test-patches test-gpu test-tpu sanitize lint format bench docs wheel \
  sdist clean FORCE

build: $(VENV)/.installed
	@cmake --build $(BUILD) --target _XLAC
	@cmake --install $(BUILD) --prefix "$$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')" >/dev/null

# make demo TEXT=my-book.txt. The shell reads the name from the environment, so that any name is safe.
demo: export DEMO_TEXT := $(value TEXT)
unexport TEXT
demo: build
	@python -m torch_xla.demo $${DEMO_TEXT:+--} $${DEMO_TEXT:+"$$DEMO_TEXT"}

# The same script, compiled for an H100 that need not be there.
plan: build $(VENV)/.extra-cuda-compiler
	@$(WITH_CUDA_COMPILER) python -m torch_xla.plan --target h100 examples/train_gpt.py

test: build $(VENV)/.group-test $(addprefix $(VENV)/.extra-,timm finetuning cuda-compiler)
	$(PYTEST) -m "not slow"

test-all: build $(VENV)/.group-test $(addprefix $(VENV)/.extra-,timm finetuning lightning1 cuda-compiler cuda12-compiler triton) \
    test-cpp test-vendor test-replay test-padded test-processes test-kernels test-docs test-wheel sanitize test-versions
	$(PYTEST)

test-cpp: $(VENV)/.installed
	cmake -B $(BUILD) -S . -DLAZULI_CPP_TESTS=ON >/dev/null
	cmake --build $(BUILD) --target cpp_tests
	$(BUILD)/tests/cpp/cpp_tests --gtest_brief=1

# Every lowering, collective and tested model, through XLA's CUDA compiler. It needs no GPU.
test-cuda-compile: build $(VENV)/.group-test $(addprefix $(VENV)/.extra-,timm cuda-compiler cuda12-compiler)
	$(PYTEST) tests/cuda tests/clients/test_models_compile.py

# On the strict stand-in, or on the plugin in PJRT_LIBRARY_PATH. SHARE=1/4 runs a quarter.
test-vendor: build $(VENV)/.group-test
	TEST_DEVICE=VENDOR $(PYTEST) -m "not slow" --share=$(SHARE) $(ON_ANY_PLUGIN)

# The suite compiles every graph, so that it tests the lowerings. By default a new graph is replayed, and when it
# compiles depends on the launches before it, so each file keeps its order.
test-replay: build $(VENV)/.group-test
	$(PYTEST) -m "not slow" --dist loadfile --replay --share=$(SHARE) $(IN_ANY_MODE)

# The operators again, with every size padded and NaN in the padding.
test-padded: build $(VENV)/.group-test
	$(PYTEST) -m "not slow" --pad --share=$(SHARE) $(WITH_ANY_PADDING)

# The sharded operators again, with each mesh's devices in two processes.
test-processes: build $(VENV)/.group-test
	TEST_PROCESSES=2 $(PYTEST) -m "not slow" $(ON_ANY_MESH)

# With the newest JAX that this Python can install. For a newer Python:
# make test-kernels PYTHON=python3.12 VENV=build/venv-3.12 BUILD=build/3.12
test-kernels: build $(VENV)/.group-test $(addprefix $(VENV)/.extra-,newest-jax cuda-compiler triton)
	PYTHONPATH="$(abspath $(VENV))/extra/newest-jax" $(PYTEST) tests/kernels tests/interchange/test_builder.py -k "kernels or jax"

# The site builds with every link good, and the manual's snippets run.
test-docs: docs $(VENV)/.group-test $(VENV)/.extra-cuda-compiler
	$(PYTEST) tests/manual/snippets.py

# In a new environment that has no compiler.
test-wheel: wheel $(VENV)/.group-test
	python -m pytest tests/installing/from_a_wheel.py

# Each version gets an environment of about 7 GB, since PyPI's builds of PyTorch bring CUDA.
test-versions:
	for version in $(OLDEST_AND_NEWEST); do $(MAKE) test test-patches TORCH=$$version || exit; done
	for version in $(BETWEEN); do $(MAKE) test-patches TORCH=$$version || exit; done

test-patches: build $(VENV)/.group-test $(VENV)/.extra-finetuning
	$(PYTEST) tests/patches tests/operators/test_registry.py tests/test_training.py

# See docs/hardware-check.md.
test-gpu: DEVICE := CUDA
test-tpu: DEVICE := TPU
test-gpu test-tpu:
	@PATH="$(CALLERS_PATH)" PYTHONPATH="tests$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m hardware $(DEVICE) $(OPTIONS)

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
	lint-imports --no-cache --no-logo
	@clang-format --dry-run --Werror $(CXX_FILES)
	@cmake -B $(BUILD)/by-file -S . -G Ninja -DPython_EXECUTABLE=$(BIN)/python -DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_UNITY_BUILD=OFF -DLAZULI_CPP_TESTS=ON >/dev/null
	python .ci/tidy_changed.py $(BUILD)/by-file

format: $(VENV)/.group-lint
	@ruff check --fix-only --quiet
	ruff format --quiet
	@clang-format -i $(CXX_FILES)

bench: build $(VENV)/.group-test $(VENV)/.group-bench $(addprefix $(VENV)/.extra-,cuda-compiler decoding)
	python benchmarks/training.py --ways eager inductor xla cached --rounds 2 --chart docs/speed.svg
	python benchmarks/training.py --avx2 --rounds 2
	python benchmarks/training.py --inference --rounds 2
	python benchmarks/training.py --ways xla xla-bf16 captured captured-bf16 --workloads mlp
	python benchmarks/kernel_gains.py
	python benchmarks/scaling.py
	python benchmarks/changing_shapes.py
	PYTHONPATH=tests python benchmarks/compile_cliffs.py
	PYTHONPATH="$(abspath $(VENV))/extra/decoding" python benchmarks/decoding.py
	python benchmarks/overhead.py
	python benchmarks/compile_time.py
	python benchmarks/replicas.py
	python benchmarks/fully_shard.py
	python benchmarks/spmd.py
	$(WITH_CUDA_COMPILER) python benchmarks/gpu_programs.py
	$(WITH_CUDA_COMPILER) python benchmarks/sharded_programs.py
	$(WITH_CUDA_COMPILER) python benchmarks/memory_plans.py

docs: build $(VENV)/.group-docs
	mkdocs build --strict --site-dir build/site

# make wheel TORCH=2.16. It needs a glibc as new as this machine's; .github/workflows/release.yml builds for older ones.
wheel: $(VENV)/.installed $(VENV)/.group-release
	rm -rf $(BUILD)/wheel
	python -m build --wheel --no-isolation --outdir $(BUILD)/wheel --config-setting build-dir=$(BUILD)
	auditwheel repair --exclude libc10.so --exclude 'libtorch*.so' --wheel-dir dist $(BUILD)/wheel/*.whl

sdist: $(VENV)/.group-build $(VENV)/.group-release
	python -m build --sdist --no-isolation

clean:
	rm -rf build dist

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	@touch $@

$(VENV)/.group-%: pyproject.toml $(VENV)/.created
	@echo '$(TORCH_REQUIREMENT)' >$(VENV)/constraints.txt
	$(BIN)/pip install --quiet --constraint $(VENV)/constraints.txt --group $*
	@touch $@

# Packages that only some tests put on their path.
$(VENV)/.extra-%: pyproject.toml $(VENV)/.created
	rm -rf $(VENV)/extra/$*
	$(BIN)/pip install --quiet --no-deps --target $(VENV)/extra/$* --group $*
	@touch $@

# Again if the build folder is gone.
$(VENV)/.installed: $(VENV)/.group-build $(if $(wildcard $(BUILD)/build.ninja),,FORCE)
	@echo "Building Lazuli, which takes a few minutes the first time"
	$(BIN)/pip install --verbose --no-build-isolation --no-deps --editable . --config-settings build-dir=$(BUILD) \
	  --config-settings cmake.define.LAZULI_WERROR=$(if $(CI),ON,OFF)
	@touch $@

.PRECIOUS: $(VENV)/.group-%
