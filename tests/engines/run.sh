#!/usr/bin/env bash
# Drives real llama.cpp and Ollama servers through the gateway with the official clients.
# Usage: run.sh PATH/TO/dio [--engine URL] [pytest arguments]
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
DIO_TEST_BINARY=$(realpath -e "${1:?usage: run.sh PATH/TO/dio [--engine URL] [pytest arguments]}")
export DIO_TEST_BINARY PYTHONDONTWRITEBYTECODE=1
shift

"$here/install.sh"
cd "$here"
exec "${DIO_TEST_CACHE:-$HOME/.cache/dio-tests}/clients/bin/pytest" -q -p no:cacheprovider "$@"
