PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PEERS ?= $(HOME)/.cache/manyrail/peers

BIN := .venv/bin
# random-llama-8b and random-qwen3-30b-a3b are written on first use.
BENCH_MODEL := $(if $(filter random-%,$(MODEL)),$(PEERS)/$(MODEL),$(MODEL))
KERNEL_SOURCES := $(wildcard kernels_cpu/manyrail_kernels_cpu/csrc/*)

.PHONY: install run test lint lanes bench bench-peers bench-server bench-perplexity clean

install: .venv/.installed

.venv/.installed: pyproject.toml setup.py constraints.txt $(KERNEL_SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

run: install
	$(BIN)/manyrail serve $(MODEL)

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m "not slow" --numprocesses auto --maxprocesses 4 \
		--dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The longest come first, for `make --jobs`.
lanes: lane-emulated lane-compile lane-install lane-simulated lane-cpu lane-lm-eval lane-gguf lane-ray \
	lane-replicas lane-parallel lane-structured lane-reference lane-lora lane-formats lane-self-test \
	lane-slow lane-new-plugin lane-workflows lane-deploy

lane-ipex: # it makes an environment of its own
	PYTHON=$(PYTHON) lanes/ipex.sh

lane-lm-eval: install
	tests/lm_eval_lane/run.sh

lane-deploy: install
	deploy/check.sh

lane-%: install
	lanes/$*.sh

bench: bench-peers
	$(BIN)/python -m benchmarks.versus $(BENCH_MODEL) $(PEERS) --page docs/performance.md $(BENCH_FLAGS)

bench-peers: install $(filter $(PEERS)/%,$(BENCH_MODEL))
	PYTHON=$(BIN)/python benchmarks/build_llama_cpp.sh $(PEERS)/llama.cpp $(BENCH_MODEL)
	PYTHON=$(BIN)/python benchmarks/build_openvino.sh $(PEERS)/openvino $(BENCH_MODEL)

$(PEERS)/random-%: | install
	$(BIN)/python -m benchmarks.real_width $* $@

bench-server: install
	$(BIN)/python -m benchmarks.server $(MODEL)

bench-perplexity: install
	PYTHON=$(BIN)/python benchmarks/build_llama_cpp.sh $(PEERS)/llama.cpp $(MODEL)
	$(BIN)/python -m benchmarks.perplexity $(PEERS)/llama.cpp

bench-%: install
	$(BIN)/python -m benchmarks.$*

clean:
	rm -rf .venv .venv-* reports build dist *.egg-info kernels_cpu/manyrail_kernels_cpu/*.so
