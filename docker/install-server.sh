#!/bin/bash
# Installs MLServer, this package with its kernels, and the entry point, in a new environment.
#
#   PYTHON           The interpreter to make it from
#   TORCH_INDEX_URL  An index to take torch from, such as that of its CPU builds
set -euo pipefail

prefix=${1:?Usage: install-server.sh FOLDER [EXTRA,...]}
extras=${2:+[$2]}
source=$(cd "$(dirname "$0")/.." && pwd)

"${PYTHON:-python3}" -m venv "$prefix"
install=("$prefix/bin/pip" install --no-cache-dir --constraint "$source/constraints.txt")
if [[ -n ${TORCH_INDEX_URL:-} ]]; then
    "${install[@]}" --no-deps --index-url "$TORCH_INDEX_URL" torch
fi
MLSERVER_LLM_REQUIRE_KERNELS=1 "${install[@]}" "$source$extras"
install -m 755 "$source/docker/entrypoint.sh" "$prefix/bin/entrypoint"

# torch's wheel carries its own C++ test programs.
rm -rf "$prefix"/lib/python*/site-packages/torch/{test,bin/test_*,bin/*Test}
