# Each target sets up what it needs in .venv. The machine needs Python 3.10+ with its headers, and a C++17 compiler.
PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard native/*.* native/python/*.*)
# The AArch64 kernels run under qemu, odb is tested in gdb, one test trains on Fashion-MNIST, and one builds a network.
SYSTEM_PACKAGES := gdb qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross dataset-fashion-mnist iproute2
# OpenCL kernels run on PoCL, and under Oclgrind.
SYSTEM_PACKAGES += pocl-opencl-icd oclgrind
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo wheel docs test test-slow test-avx2 test-install cuda-compile gpu-check endurance lint stubs compatibility bench
.PHONY: system-packages ratings libraries

demo: .venv/demo.installed
	$(BIN)/python examples/digits.py

# auditwheel looks for patchelf on the PATH.
wheel: .venv/wheel.installed
	rm -rf build/unrepaired
	$(BIN)/python -m build --outdir build/unrepaired
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/unrepaired/*.whl
	cp build/unrepaired/*.tar.gz dist

docs: export NO_MKDOCS_2_WARNING := 1
docs: .venv/docs.installed
	$(BIN)/mkdocs build --strict

test: .venv/test.installed system-packages ratings libraries
	$(BIN)/pytest -q -n auto -m "not slow and not huge and not gpu"

test-slow: .venv/test.installed system-packages ratings libraries
	$(BIN)/pytest -q -n auto -m "slow and not huge and not gpu"

test-avx2: .venv/test.installed
	BRAIDFLOW_CPU_TARGET=avx2 $(BIN)/pytest -q -n auto --ignore tests/backends/opencl \
		tests/kernel tests/backends tests/ops tests/optim tests/graph/test_inference.py

test-install: .venv/test.installed system-packages
	$(BIN)/python tools/check_install.py $(if $(PYTHONS),--python $(PYTHONS))

endurance: .venv/test.installed system-packages
	$(BIN)/python benchmarks/endurance.py

cuda-compile: .venv/test.installed
	$(BIN)/python -m tools.cuda_compile

# It installs nothing: PYTHON must have PyTorch and the cuda extra's packages.
gpu-check:
	$(PYTHON) tools/gpu_check.py

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python tools/write_stubs.py --check
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: .venv/test.installed
	$(BIN)/python tools/write_stubs.py
	$(BIN)/python tools/write_settings.py
	$(BIN)/python -m tools.write_api

compatibility: .venv/test.installed
	$(BIN)/python -m tools.write_compatibility

bench: SYSTEM_PACKAGES += libclblast1
bench: export PYTHONPATH := build/peers
bench: .venv/test.installed system-packages libraries build/peers/installed
	for name in training decoding inference ddp sweep lazy_adam opencl overheads compiling planning zero report; do \
		$(BIN)/python benchmarks/$$name.py || exit; \
	done

# OpenVINO's one further dependency sends usage statistics, and it runs without.
build/peers/installed: | $(BIN)/python
	$(BIN)/pip install -q matplotlib
	$(BIN)/pip install -q --no-deps --upgrade --target $(@D) openvino==2026.5.1
	touch $@

system-packages:
	dpkg -s $(SYSTEM_PACKAGES) >/dev/null 2>&1 || \
		{ $(SUDO) apt-get update -q && $(SUDO) apt-get install -q -y --no-install-recommends $(SYSTEM_PACKAGES); }

ratings: build/lme4/unpacked

# Installing the package would bring all of R. A clean machine has no package lists yet.
build/lme4/unpacked:
	rm -rf $(@D) && mkdir -p $(@D)
	cd $(@D) && { apt-get download -q r-cran-lme4 || { $(SUDO) apt-get update -q && apt-get download -q r-cran-lme4; }; }
	dpkg-deb -x $(@D)/*.deb $(@D)
	touch $@

libraries: build/libraries/installed

# Apart from .venv and without their dependencies, so that none can replace the PyTorch that tests compare with.
build/libraries/installed: tests/libraries/requirements.txt | $(BIN)/python
	rm -rf $(@D)
	$(BIN)/pip install -q --no-deps --target $(@D) -r $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	$(BIN)/python -m compileall -q src
	touch $@
