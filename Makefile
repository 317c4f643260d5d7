PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BASE ?= origin/main
PEERS ?= $(HOME)/.cache/manyrail/peers

BIN := .venv/bin
HYBRID := random-qwen3.5-0.8b
# random-llama-8b, random-qwen3-30b-a3b and random-qwen3.5-0.8b are written on first use.
BENCH_MODEL := $(if $(filter random-%,$(MODEL)),$(PEERS)/$(MODEL),$(MODEL))
# Those that a change since BASE affects.
LANES := $(addprefix lane-,$(shell $(PYTHON) lanes/affected.py $(BASE) || echo unknown))
KERNEL_SOURCES := $(wildcard kernels_cpu/manyrail_kernels_cpu/csrc/*)

# Every child process would otherwise compile our modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install run test lint docs lanes check check-all bench bench-peers bench-server bench-conversation bench-cores bench-openvino_plugin bench-perplexity bench-embeddings model-matrix clean

install: .venv/.installed

.venv/.installed: pyproject.toml setup.py constraints.txt $(KERNEL_SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

run: install
	$(BIN)/manyrail serve $(MODEL)

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m "not slow and not real_model" \
		--numprocesses auto --maxprocesses 4 --dist loadfile --junitxml reports/tests.xml

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m manyrail.cli.vllm_page docs/vllm.md
	$(BIN)/python -m manyrail.cli.reference_page docs/reference.md

# pip uses one core, so `lane-install` runs beside it. Three jobs then suit two cores, as many lanes
# wait for downloads or for timeouts.
check:
	rm -f reports/timings.tsv
	lanes/timed.sh install $(MAKE) --jobs=2 --output-sync=target install $(filter lane-install,$(LANES))
	lanes/timed.sh test $(MAKE) test
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive \
		lanes/timed.sh lint+lanes $(MAKE) --jobs=3 --output-sync=target lint $(filter-out lane-install,$(LANES))
	@cat reports/timings.tsv

check-all:
	$(MAKE) check BASE=

lanes: $(LANES)

lane-install: # it makes an environment of its own
	PYTHON=$(PYTHON) lanes/timed.sh $@ lanes/install.sh

lane-ipex: # it makes an environment of its own
	PYTHON=$(PYTHON) lanes/ipex.sh

lane-%: install
	lanes/timed.sh $@ lanes/$*.sh

# The hybrid has no multi-token prediction head to convert. Manyrail does not read its GGUF files, and
# its export to OpenVINO is untried.
ifeq ($(MODEL),$(HYBRID))
export CONVERT_FLAGS := --no-mtp
export GGUF_TYPES := q8_0 q4_0
MODEL_FLAGS := --peers llama.cpp --precisions 16-bit int8 int4
endif

bench: bench-peers
	$(BIN)/python -m benchmarks.versus $(BENCH_MODEL) $(PEERS) --page docs/performance.md $(MODEL_FLAGS) $(BENCH_FLAGS)
	$(BIN)/python -m benchmarks.host_time

bench-peers: install $(filter $(PEERS)/%,$(BENCH_MODEL))
	PYTHON=$(BIN)/python benchmarks/build_llama_cpp.sh $(PEERS)/llama.cpp $(BENCH_MODEL)
ifneq ($(MODEL),$(HYBRID))
	PYTHON=$(BIN)/python benchmarks/build_openvino.sh $(PEERS)/openvino $(BENCH_MODEL)
endif

$(PEERS)/random-%: | install
	$(BIN)/python -m benchmarks.real_width $* $@

bench-server: install
	$(BIN)/python -m benchmarks.server $(MODEL)

bench-conversation: install $(PEERS)/$(HYBRID)
	$(BIN)/python -m benchmarks.conversation $(PEERS)/$(HYBRID)

bench-cores: install $(PEERS)/random-llama-8b $(PEERS)/random-qwen3-30b-a3b
	$(BIN)/python -m benchmarks.cores $(filter $(PEERS)/%,$^) $(BENCH_FLAGS)

bench-openvino_plugin: install
	PYTHON=$(BIN)/python benchmarks/build_openvino.sh $(PEERS)/openvino $(MODEL)
	$(BIN)/python -m benchmarks.openvino_plugin $(MODEL) $(PEERS) $(BENCH_FLAGS)

bench-perplexity: install
	PYTHON=$(BIN)/python benchmarks/build_llama_cpp.sh $(PEERS)/llama.cpp $(MODEL)
	$(BIN)/python -m benchmarks.perplexity $(PEERS)/llama.cpp --model $(MODEL)

bench-embeddings: install
	$(BIN)/python -m pip install --quiet onnx==1.24.0 onnxruntime==1.32.0
	$(BIN)/python -m benchmarks.embeddings $(PEERS)/llama.cpp $(BENCH_FLAGS)

bench-%: install
	$(BIN)/python -m benchmarks.$* $(BENCH_FLAGS)

model-matrix: install
	$(BIN)/python -m tests.transformers_backend.matrix $(MATRIX_FLAGS)

clean:
	rm -rf .venv .venv-* reports build dist *.egg-info kernels_cpu/manyrail_kernels_cpu/*.so
