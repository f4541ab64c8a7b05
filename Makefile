VENV := .venv
BIN := $(VENV)/bin
AGENTS := build/agents
EMBEDDERS := build/embedders
EVALUATORS := build/evaluators
QUANTIZED := build/quantized
TRANSFORMERS_4 := build/transformers-4
TRITON := build/triton
HAS_TRITON := $(filter Linux,$(shell uname))
INTERPRETED := PYTHONPATH="$(CURDIR)/$(TRITON)" TRITON_INTERPRET=1 $(BIN)/pytest
ONE_REPLAY := "tests/gpu/test_graph_replays.py::test_a_family_replays_transformers_logits[qwen3.5]"
REFERENCE := tests/loading/reference
KERNELS := setup.py $(wildcard mlserver_llm/ops/cpu/csrc/*)
SUPPORTED := import ensurepip, sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))

.PHONY: serve test lint format clean bench bench-constraints bench-formats bench-frontend bench-memory bench-vllm
.PHONY: test-backend test-evaluators test-install test-quantized test-slow test-transformers-4 soak
.PHONY: bench-host bench-steps bench-speculation-cost bench-embeddings gpu-report bench-dtypes test-arm test-embeddings
.PHONY: bench-arithmetic bench-adapters bench-bandwidth bench-gpu bench-packed bench-speculation bench-stalls test-agents test-gpu test-triton

serve: $(VENV)/installed
	$(BIN)/mlserver start settings_examples/quickstart

# Two files at a time: much of the wait is for processes to start, on one core.
test: lint $(if $(HAS_TRITON),$(TRITON)/made)
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile
	$(if $(HAS_TRITON),$(INTERPRETED) tests/gpu/test_families.py tests/gpu/test_report.py $(ONE_REPLAY))

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(VENV)/installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

test-backend: $(VENV)/installed-dev
	@test -n "$(SETTINGS)" || { echo "Usage: make test-backend SETTINGS=<path of a model-settings.json>" >&2; exit 2; }
	MLSERVER_LLM_TEST_SETTINGS="$(SETTINGS)" $(BIN)/pytest -m "" tests/backends/test_conformance.py

test-slow: $(VENV)/installed-dev
	$(BIN)/pytest -m slow

soak: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.soak
	MLSERVER_LLM_TEST_EXAMPLES=500 $(BIN)/pytest tests/server/test_any_request.py

test-transformers-4: $(VENV)/installed-dev $(TRANSFORMERS_4)/made
	MLSERVER_LLM_TEST_TRANSFORMERS_4="$(CURDIR)/$(TRANSFORMERS_4)" $(BIN)/pytest -m "" \
		tests/backends/test_transformers_4.py tests/backends/test_conformance.py

test-gpu: $(VENV)/installed-dev
	@$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "This needs a GPU and a CUDA build of torch.")'
	$(BIN)/pytest tests/gpu

test-triton: $(VENV)/installed-dev $(TRITON)/made
	$(INTERPRETED) tests/gpu
	$(INTERPRETED) -m slow tests/test_gpu_report.py tests/gpu/test_report.py
	PYTHONPATH="$(CURDIR)/$(TRITON)" $(BIN)/pytest tests/gpu/test_compiles.py tests/gpu/test_lora.py tests/gpu/test_packed_compiles.py

test-arm: $(VENV)/installed-dev
	$(BIN)/pytest -m arm tests/arm

test-embeddings: $(VENV)/installed-dev $(EMBEDDERS)/made
	PYTHONPATH="$(CURDIR)/$(EMBEDDERS)" $(BIN)/pytest -m embeddings

test-evaluators: $(VENV)/installed-dev $(EVALUATORS)/made
	EVALUATORS_BIN="$(CURDIR)/$(EVALUATORS)/bin" $(BIN)/pytest -m evaluators

test-agents: $(VENV)/installed-dev $(AGENTS)/made
	AGENTS_PYTHON="$(CURDIR)/$(AGENTS)/bin/python" $(BIN)/pytest -m agents tests/agents

test-install: $(VENV)/installed-dev
	$(BIN)/pytest -m install

test-quantized: $(VENV)/installed-dev $(QUANTIZED)/made
	QUANTIZED_CHECKPOINTS=$(QUANTIZED) $(BIN)/pytest -m quantized

bench: $(VENV)/installed-dev
	@test -n "$(PEER)" || { echo "Usage: make bench PEER=<path of llama-server, or its URL>" >&2; exit 2; }
	$(BIN)/python -m benchmarks.race "$(PEER)" --quantization "$(or $(QUANTIZATION),none)" $(ARGS)

bench-arithmetic: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.arithmetic $(ARGS)

bench-steps: $(VENV)/installed-dev
	@test -n "$(AGAINST)" || { echo "Usage: make bench-steps AGAINST=<another checkout, with its kernels built>" >&2; exit 2; }
	$(BIN)/python -m benchmarks.steps "$(AGAINST)" $(ARGS)

bench-bandwidth: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.bandwidth $(ARGS)

bench-speculation: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.speculation --quantization "$(or $(QUANTIZATION),none)" $(ARGS)

bench-speculation-cost: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.speculation_cost $(ARGS)

bench-host: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.host_time $(ARGS)

bench-adapters: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.adapters --quantization "$(or $(QUANTIZATION),none)" $(ARGS)

bench-vllm: $(VENV)/installed-dev
	@test -n "$(VLLM_PYTHON)" || { echo "Usage: make bench-vllm VLLM_PYTHON=<an interpreter that has vLLM>" >&2; exit 2; }
	$(BIN)/python -m benchmarks.vllm_overhead "$(VLLM_PYTHON)"

# A CUDA build of torch brings its own Triton. Any other needs one, for the interpreter.
gpu-report: $(VENV)/installed-dev
	@$(BIN)/python -c 'import triton' 2>/dev/null || { $(MAKE) $(TRITON)/made && export PYTHONPATH="$(CURDIR)/$(TRITON)"; } && \
	$(BIN)/python -m benchmarks.gpu $(if $(VLLM_PYTHON),--vllm-python "$(VLLM_PYTHON)") $(ARGS)

bench-gpu:
	$(MAKE) gpu-report ARGS="race --output build/gpu-race.md $(ARGS)"

bench-dtypes: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.emulated_dtypes $(ARGS)

bench-constraints: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.constraints

bench-formats: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.formats $(if $(PEER),--peer "$(PEER)")

bench-memory: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.memory

bench-packed: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.packed_memory $(ARGS)

bench-embeddings: $(VENV)/installed-dev $(EMBEDDERS)/made
	PYTHONPATH="$(CURDIR)/$(EMBEDDERS)" $(BIN)/python -m benchmarks.embeddings

bench-frontend: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.frontend $(ARGS)

bench-stalls: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.stalls

clean:
	rm -rf $(VENV) build dist *.egg-info mlserver_llm/ops/cpu/*.so

$(BIN)/pip:
	@for python in $(if $(PYTHON),"$(PYTHON)",python3 python3.12 python3.11 python3.10); do \
		if "$$python" -c '$(SUPPORTED)' 2>/dev/null; then exec "$$python" -m venv $(VENV); fi; \
	done; \
	echo "MLServer needs Python 3.10, 3.11 or 3.12, with venv. Install one, or name it: make PYTHON=/path/to/python" >&2; \
	exit 1

# gptqmodel gets an environment of its own, since its pins clash with MLServer's.
$(QUANTIZED)/made: $(REFERENCE)/requirements.txt $(REFERENCE)/quantize.py | $(BIN)/pip
	rm -rf $(QUANTIZED)
	$(BIN)/python -m venv $(QUANTIZED)/env
	$(QUANTIZED)/env/bin/pip install --requirement $(REFERENCE)/requirements.txt
	cd $(QUANTIZED) && GPTQMODEL_CPU_WORKERS=2 env/bin/python "$(CURDIR)/$(REFERENCE)/quantize.py" real .
	touch $@

$(AGENTS)/made $(EVALUATORS)/made: build/%/made: tests/%/requirements.txt | $(BIN)/pip
	rm -rf $(@D)
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/pip install --requirement $<
	touch $@

# Workers get this in front of the environment's transformers 5, which the server keeps.
$(TRANSFORMERS_4)/made: | $(BIN)/pip
	rm -rf $(TRANSFORMERS_4)
	$(BIN)/pip install --target $(TRANSFORMERS_4) --no-deps transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
	touch $@

# Without their dependencies, so that they use the environment's own torch and transformers.
$(EMBEDDERS)/made: tests/pooling/requirements.txt | $(BIN)/pip
	rm -rf $(EMBEDDERS)
	$(BIN)/pip install --target $(EMBEDDERS) --no-deps --requirement $<
	touch $@

$(TRITON)/made: | $(BIN)/pip
	rm -rf $(TRITON)
	$(BIN)/pip install --target $(TRITON) --no-deps triton==3.7.1
	touch $@

# The kernels are optional to pip, so old ones go first: a failed build must not leave them in use.
$(VENV)/installed: pyproject.toml constraints.txt $(KERNELS) | $(BIN)/pip
	rm -f mlserver_llm/ops/cpu/*.so
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

$(VENV)/installed-dev: requirements-dev.txt $(VENV)/installed
	$(BIN)/pip install --constraint constraints.txt --requirement requirements-dev.txt
	touch $@
