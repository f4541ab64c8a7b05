#!/bin/bash
# Makes an interpreter that already has a vendor's engine appear at FOLDER/BACKEND, where the
# server looks when MLSERVER_LLM_ENGINES_DIR is FOLDER.
set -euo pipefail

usage="Usage: link-engine.sh FOLDER BACKEND INTERPRETER"
name=${3:?$usage}
wrapper=$1/$2/bin/python

if ! python=$(command -v "$name"); then
    echo "There is no program $name; name the interpreter that has the engine." >&2
    exit 1
fi
# With no device at hand, the engine itself may not import.
"$python" -c 'import psutil, transformers'
if [[ -e $wrapper ]]; then
    echo "$wrapper is there already." >&2
    exit 1
fi

mkdir -p "$(dirname "$wrapper")"
{
    echo '#!/bin/bash'
    # The vendor's search paths hold a torch of their own, so only the engine may get them.
    for variable in LD_LIBRARY_PATH PYTHONPATH; do
        if [[ -n ${!variable:-} ]]; then
            # shellcheck disable=SC2016
            printf 'export %s=${%s:+$%s:}%q\n' "$variable" "$variable" "$variable" "${!variable}"
        fi
    done
    printf 'exec %q "$@"\n' "$python"
} >"$wrapper"
chmod 755 "$wrapper"
