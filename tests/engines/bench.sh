#!/usr/bin/env bash
# Compares time to first token through dio and through nginx, on two real llama.cpp servers.
# Usage: bench.sh PATH/TO/dio. Needs nginx, and two cores with nothing else to do.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
DIO_TEST_BINARY=$(realpath -e "${1:?usage: bench.sh PATH/TO/dio}")
export DIO_TEST_BINARY PYTHONDONTWRITEBYTECODE=1
shift

"$here/install.sh"
exec "${DIO_TEST_CACHE:-$HOME/.cache/dio-tests}/clients/bin/python" "$here/first_token.py" "$@"
