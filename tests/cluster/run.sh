#!/usr/bin/env bash
# Runs gateways with a real Valkey, Kubernetes control plane and OpenID provider, which it installs
# under $DIO_TEST_CACHE. Needs micromamba, python3 with venv, npm, openssl and iproute2.
# Usage: run.sh PATH/TO/dio [pytest arguments]
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
DIO_TEST_BINARY=$(realpath -e "${1:?usage: run.sh PATH/TO/dio [pytest arguments]}")
export DIO_TEST_BINARY PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=$here/../engines PATH=$PATH:/usr/sbin
shift

tools=${DIO_TEST_CACHE:-$HOME/.cache/dio-tests}/cluster
if [[ ! -x $tools/bin/helm ]]; then
    micromamba create -q -y -p "$tools" -c conda-forge valkey-server etcd=3.4.16 \
        kubernetes-server=1.34.3 kubernetes-client=1.34.3 kubernetes-helm
fi
if ! cmp -s "$here/requirements.txt" "$tools/venv/requirements.txt"; then
    python3 -m venv "$tools/venv"
    "$tools/venv/bin/pip" install -q -r "$here/requirements.txt"
    cp "$here/requirements.txt" "$tools/venv/"
fi
if ! cmp -s "$here/package.json" "$tools/node/installed.json"; then
    install -D -m 644 "$here/package.json" "$tools/node/package.json"
    npm install --silent --no-audit --prefix "$tools/node"
    cp "$here/package.json" "$tools/node/installed.json"
fi

cd "$here"
pytest=("$tools/venv/bin/pytest" -q -rs -p no:cacheprovider "$@")
# An EndpointSlice may not hold a loopback address. In a network namespace with no way out, the
# loopback device can have others.
network='ip link set lo up && ip address add 198.51.100.1/24 dev lo'
if unshare -rn sh -c "$network"; then
    DIO_TEST_POD_NETWORK=198.51.100 exec unshare -rn sh -c "$network"' && exec "$@"' sh "${pytest[@]}"
fi
exec "${pytest[@]}"
