# The first of these versions that runs. That in .python-version has ONNX Runtime, whose tests are
# skipped on later ones. A pyenv shim can exist and still fail, above all in this directory.
PYTHON_VERSIONS := $(shell cat .python-version) 3.15 3
PRINT_PATH := -c 'import sys; print(sys.executable)' 2>/dev/null
PYTHON ?= $(or $(shell cd / && for version in $(PYTHON_VERSIONS); do \
	python$$version $(PRINT_PATH) || PYENV_VERSION=$$version python$$version $(PRINT_PATH) && break; \
	done),$(error No Python found. Install Python 3.15, or pass PYTHON=PATH))
BIN := .venv/bin
PYTEST_ARGS ?=
# For `weights`. AMP=--amp is faster, on a GPU or a CPU with bfloat16.
AMP ?=
WORK_DIR := work_dirs/rfcn-san-voc

.PHONY: demo test lint weights

demo: .venv/installed
	$(BIN)/mmsan demo

test: .venv/installed-dev
	$(BIN)/pytest $(PYTEST_ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

weights: .venv/installed
	$(BIN)/mmsan train san/rfcn_r50_voc07 $(AMP) --work-dir $(WORK_DIR) \
		$(if $(wildcard $(WORK_DIR)/last.pth),--resume) \
		--cfg-options val_cfg=None val_dataloader=None val_evaluator=None
	$(BIN)/python tools/pack_weights.py san/rfcn_r50_voc07 $(WORK_DIR)/last.pth \
		mmsan/weights/rfcn-san-voc.pth --threshold 0.3

# OpenCV's GUI build needs libraries that a headless server lacks.
.venv/installed: setup.cfg requirements.txt
	test -x $(BIN)/pip || "$(PYTHON)" -m venv .venv
	$(BIN)/pip install -e .
	$(BIN)/python -c "import cv2" 2>/dev/null || \
		$(BIN)/pip install --force-reinstall --no-deps opencv-python-headless
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -e ".[dev]"
	touch $@
