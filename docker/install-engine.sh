#!/bin/bash
# Installs an engine in an environment of its own, at FOLDER/ENGINE. The server looks there when
# MLSERVER_LLM_ENGINES_DIR is FOLDER.
#
#   PYTHON  The interpreter to make it from
set -euo pipefail

usage="Usage: install-engine.sh FOLDER vllm|deepspeed"
engine=${2:?$usage}
prefix=$1/$engine
source=$(cd "$(dirname "$0")/.." && pwd)

add() { "$prefix/bin/pip" install --no-cache-dir "$@"; }

install_vllm() {
    # The Ray that this vLLM is tested with. Keep `rayVersion` in seldon/ray/ the same.
    add vllm==0.35.0 'ray[default]==2.56.1'
}

install_deepspeed() {
    local pinned=(--constraint "$source/constraints.txt")
    add "${pinned[@]}" accelerate llguidance ninja psutil setuptools torch transformers wheel
    # DeepSpeed's build records the torch that it finds. Its ragged engine needs the other two.
    add "${pinned[@]}" --no-build-isolation deepspeed \
        deepspeed-kernels==0.0.1.dev1698255861 qtorch==0.3.0
}

if [[ $engine != vllm && $engine != deepspeed ]]; then
    echo "$usage" >&2
    exit 2
fi
"${PYTHON:-python3}" -m venv "$prefix"
"install_$engine"
