PYTHON ?= python3
BIN := .venv/bin

.PHONY: audit test lint sums

# More options: make audit ARGS="--bundle published -m core"
audit: .venv/.installed
	$(BIN)/pytest claims/ $(ARGS)

test: .venv/.installed
	$(BIN)/pytest tests/ -n 2 --dist loadfile $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sums:
	git ls-files -z fixtures | xargs -0 sha256sum > SHA256SUMS

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[corpus,harness,test,lint]"
	touch $@
