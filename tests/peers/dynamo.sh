#!/bin/sh
# Benchmarks dio beside NVIDIA Dynamo's KV router, on Dynamo's own simulated engines.
# Needs python3 with venv, `ip`, user namespaces, and the tokenizer that tests/engines/install.sh gets.
#
#   cargo build --release && tests/peers/dynamo.sh [ARGUMENTS OF beside_dynamo.py]
set -eu

here=$(cd "$(dirname "$0")" && pwd)
cache=${DIO_TEST_CACHE:-$HOME/.cache/dio-tests}
venv=$cache/dynamo
PATH=$PATH:/usr/sbin

if ! "$venv/bin/python" -c 'import dynamo.runtime, uvloop' 2>/dev/null; then
    python3 -m venv "$venv"
    # Its full list of dependencies is for real engines and Kubernetes.
    "$venv/bin/pip" install --quiet uvloop 'pydantic<=2.13.5' msgspec pyyaml packaging typing-extensions
    "$venv/bin/pip" install --quiet --no-deps ai-dynamo==1.6.1 ai-dynamo-runtime==1.6.1
fi

# Dynamo binds and dials the host's own address, so it gets a network that has only loopback.
# The namespace for processes ends them all with the script.
exec unshare --map-root-user --net --pid --fork --kill-child \
    sh -c 'ip link set lo up && exec "$@"' sh \
    "$venv/bin/python" -B "$here/${SCRIPT:-beside_dynamo.py}" --tokenizer "$cache/weights" \
    --dio "${BINARY:-$here/../../target/release/dio}" "$@"
