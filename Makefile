# Usage: make demo | features [DATA=dir] | test | dist | bench [FILMS=dir] [MOVIEQA=dir]. ARGS="…" adds flags.

VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
CLI := $(BIN)/rwmn-cli
export PATH := $(PATH):$(CURDIR)/.venv/ffmpeg/bin

# A path may contain any character, so recipes read it from the environment, where make does not expand it.
unexport DATA FILMS MOVIEQA
export RWMN_DATA := $(value DATA)
export RWMN_FILMS := $(value FILMS)
export RWMN_MOVIEQA := $(value MOVIEQA)

.PHONY: demo features test dist bench setup ffmpeg

demo: setup
	$(CLI) sample demo/sample
	$(CLI) features demo/sample --cache demo/features $(ARGS)
	$(CLI) train --cache demo/features --out demo/run --force

features: setup
	@case "$$RWMN_DATA" in \
	  "~/"*) set -- "$$HOME/$${RWMN_DATA#??}" ;; \
	  ?*) set -- "$$RWMN_DATA" ;; \
	  *) if [ ! -e features/manifest.json ]; then $(CLI) sample demo/sample >&2 && set -- demo/sample || exit 1; fi ;; \
	esac; \
	$(CLI) features --cache features $(ARGS) -- "$$@"

test: setup
	$(BIN)/pytest -n auto --dist loadfile $(ARGS)

bench: setup
	$(BIN)/python -m benchmarks $${RWMN_FILMS:+--films "$$RWMN_FILMS"} $${RWMN_MOVIEQA:+--movieqa "$$RWMN_MOVIEQA"} $(ARGS)

setup: .venv/installed ffmpeg

# Builds the wheels of rwmn and gensim. Install them with: pip install --find-links dist dist/rwmn*.whl
dist: $(BIN)/python$(VERSION)
	@$(BIN)/python packaging/gensim/gensim_backend.py
	$(PIP) wheel --no-deps --wheel-dir dist ./packaging/gensim .

$(BIN)/python$(VERSION):
	@$(PYTHON) -c 'import sys; sys.exit(not sys.version.startswith("$(VERSION)."))' 2>/dev/null || { \
	  echo "rwmn needs Python $(VERSION), and $(PYTHON) is not that. Get it with 'uv python install $(VERSION)'," \
	    "'pyenv install $(VERSION)' or 'conda create -n rwmn python=$(VERSION)', or name it: make PYTHON=/path/to/python" >&2; \
	  exit 1; }
	$(PYTHON) -m venv $(if $(wildcard .venv/installed),--clear) .venv

.venv/installed: pyproject.toml constraints.txt $(BIN)/python$(VERSION)
	@$(BIN)/python packaging/gensim/gensim_backend.py
	$(PIP) install --constraint constraints.txt --editable ".[dev]"
	touch $@

ffmpeg: .venv/installed
	@sh scripts/install-ffmpeg.sh
