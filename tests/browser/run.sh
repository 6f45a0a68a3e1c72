#!/usr/bin/env bash
# Opens the dashboard and the what-if report in Chromium. Needs chromium on PATH, and python3 with venv.
# Usage: run.sh PATH/TO/dio [pytest arguments]. With SCREENSHOTS set to a folder, it keeps pictures there.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
DIO_TEST_BINARY=$(realpath -e "${1:?usage: run.sh PATH/TO/dio [pytest arguments]}")
export DIO_TEST_BINARY PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=$here/../engines:$here/../cluster
shift

venv=${DIO_TEST_CACHE:-$HOME/.cache/dio-tests}/browser
if ! cmp -s "$here/requirements.txt" "$venv/requirements.txt"; then
    python3 -m venv "$venv"
    "$venv/bin/pip" install -q -r "$here/requirements.txt"
    cp "$here/requirements.txt" "$venv/"
fi

cd "$here"
exec "$venv/bin/pytest" -q -p no:cacheprovider "$@"
