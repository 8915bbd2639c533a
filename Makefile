# Every target sets up .venv first, from the pins in constraints.txt.
PYTHON ?= python3
OUTPUT ?= runs/quickstart
BIN := .venv/bin

# Beside an NVIDIA GPU, `===` rules out a +cpu build, which pip would otherwise rank above the CUDA one.
TORCH := $(shell grep '^torch==' constraints.txt)
ifeq ($(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu),gpu)
TORCH := $(subst ==,===,$(TORCH))
endif

.PHONY: install quickstart test lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt '$(TORCH)' --editable '.[dev,tasks,quantization,datatrove,serve,benchmarks]'
	touch $@

quickstart: install
	$(BIN)/detox-lm run quickstart --output=$(OUTPUT)

test: install
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
