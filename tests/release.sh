#!/usr/bin/env bash
# Installs each file that deploy/release.sh built, as the manual says, with no Rust on the PATH.
# The build for the other architecture runs under qemu.
#
#   tests/release.sh [FOLDER]
#
# Needs python3 with venv, curl, qemu-user, and libc6-arm64-cross (on ARM64, libc6-amd64-cross).
# The README's first request takes the ports 8001, 8002, 8085 and 8086.
set -euo pipefail

repository=$(cd "$(dirname "$0")/.." && pwd)
files=$(realpath -e "${1:-$repository/target/dist}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
native=$(uname -m)
case $native in
x86_64) other=aarch64 ;;
*) other=x86_64 ;;
esac

# Runs a command as on a new machine that has the folder $1 on its PATH.
with() { env -i HOME="$work" XDG_RUNTIME_DIR="$work" PATH="$1:/usr/bin:/bin" "${@:2}"; }

# The README's lines that start engines and a gateway (or $start), its request, and the lines in $2.
first_request() {
    local readme=$repository/README.md
    with "$1" timeout 300 bash -euc "
        trap 'kill \$(jobs -p) 2>/dev/null; wait' EXIT
        exec >log 2>&1
        ${start:-$(grep -E '^dio (mock|serve) .*&' "$readme")}
        curl -sf --retry 120 --retry-delay 1 --retry-all-errors 127.0.0.1:8085/readyz
        $(sed -n 's/^\$ curl/curl/; /^curl/,/[^\\]$/p' "$readme") >reply
        ${2:-}" || { cat log >&2 && return 1; }
    { grep -qi '^x-dio-backend: ' reply && grep -q '"finish_reason"' reply; } ||
        { cat reply log >&2 && return 1; }
    rm reply
}

(cd "$files" && sha256sum --check --quiet SHA256SUMS)
wheel=$(echo "$files"/*"manylinux_2_28_$native.whl")

python3 -m venv by-pip
by-pip/bin/pip install --quiet --disable-pip-version-check --no-index "$wheel"
with "$work/by-pip/bin" dio demo | tee demo.txt
grep -q phased demo.txt
first_request "$work/by-pip/bin"
echo "ok: pip installs the wheel, which runs the demo and the first request"

by-pip/bin/pip install --quiet --disable-pip-version-check uv
install="UV_TOOL_BIN_DIR=$work/by-uv $work/by-pip/bin/uv tool install --offline --reinstall $wheel"
install+=" --python $work/by-pip/bin/python"
with "$work/by-uv" bash -c "$install"
# The new process is no job of this shell, so it is stopped by its pid.
first_request "$work/by-uv" "$install; dio upgrade
    pid=\$(dio status --json | grep -m 1 -oP 'pid.: \K\d+')
    kill \$pid; tail --pid \$pid -f /dev/null"
echo "ok: uv installs the wheel, and dio upgrade moves to a reinstalled one"

tar -xzf "$files"/*"-$native-linux.tar.gz"
first_request "$(echo "$work"/dio-*"-$native-linux")"
"$repository/tests/deb.sh" "$files"/*"_$(dpkg --print-architecture).deb"

tar -xzf "$files"/*"-$other-linux.tar.gz"
mkdir emulated
printf '#!/bin/sh\nexec qemu-%s -L /usr/%s-linux-gnu %s "$@"\n' "$other" "$other" \
    "$work"/dio-*"-$other-linux/dio" >emulated/dio
chmod +x emulated/dio
# qemu lacks a socket option that Pingora sets on each TCP connection that it makes. So the emulated
# gateway reaches the engine through a Unix socket, on which a native one listens.
start="dio mock -p 8001 &
    $work/by-pip/bin/dio serve -b 127.0.0.1:8001 --listen unix:$work/engine --admin-listen off &
    until curl -sf --unix-socket engine localhost/v1/models | grep mock-model; do sleep 1; done
    dio serve -b unix:$work/engine &" first_request "$work/emulated"
routes() { with "$1" dio bench -w agents -r phased --seeds 1; }
routes "$work/emulated" >emulated.txt
routes "$work/by-pip/bin" | diff - emulated.txt
echo "ok: the tarballs serve, and that for $other under emulation"

for file in "$files"/*.deb; do dpkg-deb --extract "$file" "$(basename "$file")"; done
for file in "$files"/*.whl; do python3 -m zipfile --extract "$file" "$(basename "$file")"; done
binaries=$(sha256sum dio-*-linux/dio ./*.deb/usr/bin/dio ./*.whl/*/scripts/dio | cut -d' ' -f1)
[ "$(sort <<<"$binaries" | uniq -c | awk '{print $1}' | xargs)" = "3 3" ]
echo "ok: each architecture's three files hold one binary"
