# docs/install.md explains these variables.
PYTHON ?= python3
TORCH ?=
EXTRAS ?=

BIN := .venv/bin
ALL_EXTRAS := corpus,harness,test,lint
# A stamp file's name says what has been installed.
FOR_AUDIT := .venv/.audit$(if $(EXTRAS),-$(EXTRAS))
FOR_TESTS := .venv/.installed
BUILD := $(if $(TORCH),.venv/.torch-$(TORCH))

.PHONY: audit test lint sums

# More options: make audit ARGS="--bundle published -m core"
audit: $(FOR_AUDIT)
	$(BIN)/pytest claims/ $(ARGS)

test: $(FOR_TESTS)
	$(BIN)/pytest tests/ -n 2 --dist loadfile $(ARGS)

lint: $(FOR_TESTS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sums:
	git ls-files -z fixtures | xargs -0 sha256sum > SHA256SUMS

# uv does not read pip's settings, so it is handed the mirror or folder of wheels that pip would use.
from_pip = $$($(BIN)/pip config list | sed -n "s/^[^=]*\.$1='\(.*\)'$$/--$1 \1/p" | head -n 1)
UV = $(BIN)/uv pip install --python $(BIN)/python $(call from_pip,index-url) $(call from_pip,find-links)
PACKAGES = --constraint constraints.txt --editable ".$(if $(WANTED),[$(WANTED)])"

$(FOR_AUDIT): WANTED = $(EXTRAS)
$(FOR_TESTS): WANTED = $(ALL_EXTRAS)
$(FOR_AUDIT) $(FOR_TESTS): pyproject.toml constraints.txt | $(BIN)/uv $(BUILD)
ifeq ($(TORCH),)
	@echo "Installing into .venv. On Linux, torch's default build brings gigabytes of CUDA libraries; TORCH=cpu leaves them out."
	@$(UV) $(PACKAGES) || { echo "uv failed, so pip takes over."; $(BIN)/pip install $(PACKAGES); }
else
	@$(UV) $(PACKAGES) --torch-backend $(TORCH)
endif
	@touch $@

# Torch's build has a stamp of its own, which every target shares.
.venv/.torch-%: | $(BIN)/uv
	@echo "Installing torch's $* build into .venv."
	@rm -f .venv/.torch-*
	@$(UV) --constraint constraints.txt --torch-backend $* --reinstall-package torch torch
	@touch $@

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "cl33 needs Python 3.11 or later; name one with PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt uv
