# Each target sets up what it needs in $(VENV), which it builds from this checkout.
PYTHON ?= python3
# For the install from a git URL, in `make packages`.
GIT_PYTHON ?= $(PYTHON)
# For `make soak`.
MINUTES ?= 10
PROCESSES ?= 2
# Set this to nothing to build also for instruction sets that this CPU lacks, as pip does.
THIS_CPU ?= 1
VENV ?= .venv
BIN := $(VENV)/bin
# cython-lint calls pycodestyle by name.
export PATH := $(abspath $(BIN)):$(PATH)
SOURCES := setup.py pyproject.toml $(shell find fastnorm -name '*.pyx' -o -name '*.px[di]' -o -name '*.h')
SOURCES += tools/write_signatures.py $(wildcard fastnorm/executor/signatures/*.py)

.PHONY: demo resnet18 test test-peers test-windows lint docs bench sanitize soak portability packages

demo: $(VENV)/built $(VENV)/with-onnx
# ONNX Runtime comes late to a new Python, and the demo can do without it.
	-@$(BIN)/pip install --quiet onnxruntime
	$(BIN)/fastnorm demo

resnet18: $(VENV)/built $(VENV)/with-resnet18-example
	$(BIN)/python examples/resnet18.py $(if $(IMAGE),"$(IMAGE)")

test: $(VENV)/built $(VENV)/with-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-peers: $(VENV)/built $(VENV)/with-test $(VENV)/with-peers
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/peers $(ARGS)

test-windows: | $(BIN)/python
	tools/check-windows $(BIN)/python $(ARGS)

lint: $(VENV)/built $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint fastnorm
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/built $(VENV)/with-lint
	$(BIN)/sphinx-build -q -W --keep-going -b doctest docs build/docs/doctest
	$(BIN)/sphinx-build -q -W --keep-going -b html docs build/docs/html

bench: $(VENV)/built $(VENV)/with-test $(VENV)/with-peers $(VENV)/with-bench
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	$(BIN)/python -m benchmarks --write
	$(BIN)/python -m benchmarks.calls --write
	$(BIN)/python -m benchmarks.accuracy --write
	$(BIN)/python -m benchmarks.resources --write
# transformers needs an older tokenizers than the examples do, so the exporters get a folder of their own.
	test -d $(VENV)/exporters || $(BIN)/pip install --quiet --target $(VENV)/exporters \
		transformers==5.27.1 diffusers==0.43.0
	test -d $(VENV)/exporters/onnxruntime_genai || $(BIN)/pip install --quiet --target $(VENV)/exporters \
		--no-deps onnxruntime-genai==0.18.0 onnx-ir==1.2.0
	PYTHONPATH=$(abspath $(VENV))/exporters $(BIN)/python -m benchmarks.models.fetch
	$(BIN)/python -m benchmarks.models.plans --write
	$(BIN)/python -m benchmarks.models.language --write
	PYTHONPATH=$(abspath $(VENV))/exporters $(BIN)/python -m benchmarks.decoding --write
	PYTHONPATH=$(abspath $(VENV))/exporters $(BIN)/python -m benchmarks.backend --write
# Optimum needs older releases again. The rest of what these libraries need is in the venv.
	test -d $(VENV)/applications || $(BIN)/pip install --quiet --target $(VENV)/applications --no-deps \
		--requirement benchmarks/applications/requirements.txt
	PYTHONPATH=$(abspath $(VENV))/applications $(BIN)/python -m benchmarks.applications --write
# The README is written even if a model fails a check, and then names it.
	$(BIN)/python -m benchmarks.models --write; status=$$?; $(BIN)/python -m benchmarks.readme && exit $$status

sanitize: $(VENV)/built $(VENV)/with-test
	tools/sanitize $(BIN)/python $(abspath $(BIN))/pytest --capture sys --numprocesses 2 --dist loadfile $(ARGS)

soak: $(VENV)/built $(VENV)/with-test $(VENV)/with-peers
	tools/sanitize $(BIN)/python tools/soak $(abspath $(BIN))/python $(MINUTES) $(PROCESSES)

portability: $(VENV)/built $(VENV)/with-test
	tools/check-portability $(BIN)/python

packages:
	tools/check-packages wheel $(PYTHON) $(ARGS)
	tools/check-packages git $(GIT_PYTHON) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/built: $(SOURCES) | $(BIN)/python
	@rm -f fastnorm/_variants/*.so
	@FASTNORM_THIS_CPU=$(THIS_CPU) $(BIN)/python tools/install.py --editable .
	touch $@

$(VENV)/with-%: pyproject.toml | $(BIN)/python
	@$(BIN)/python tools/requirements.py $* > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	touch $@
