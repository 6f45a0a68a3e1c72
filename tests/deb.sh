#!/bin/sh
# Builds the Debian package and installs it under a temporary root. Serves a request through it,
# installs it again while a stream is open, and purges it. The host's own packages are not touched.
#
#   tests/deb.sh [BINARY | PACKAGE.deb]
set -eu

repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
root=$work/root
started=
finish() {
    for pid in $started; do kill "$pid" 2>/dev/null || :; done
    rm -rf "$work"
}
trap finish EXIT

fail() {
    echo "FAILED: $1" >&2
    tail -n 20 "$work"/*.log >&2
    exit 1
}

# Prints the first match of a pattern in a log, once it is there.
await() {
    for _ in $(seq 600); do
        grep -so -m 1 "$2" "$work/$1.log" && return
        sleep 0.1
    done
    fail "no '$2' in the $1's output"
}

# The temporary root has no libc of its own, hence --force-depends.
package_manager() {
    dpkg --root="$root" --log="$work/dpkg.txt" \
        --force-depends,not-root,bad-path,script-chrootless "$@" >"$work/dpkg.log" 2>&1 ||
        fail "dpkg $1"
}

chat() {
    curl -sSN --noproxy '*' --fail --max-time 120 "$gateway/v1/chat/completions" \
        -H 'Content-Type: application/json' \
        -d '{"model": "mock-model", "messages": [{"role": "user", "content": "hi"}], '"$1"'}'
}

# Gives the simulated engine new faults.
engine_faults() {
    curl -sS --noproxy '*' --fail "$engine/mock" -d '{"faults": ['"$1"']}' >/dev/null
}

case ${1:-} in
'') package=$("$repository/deploy/deb/build.sh") ;;
*.deb) package=$(realpath -e "$1") ;;
*) package=$("$repository/deploy/deb/build.sh" "$1" "$work") ;;
esac
cd "$work"
mkdir -p "$root/var/lib/dpkg" "$root/var/lib/dio"
package_manager --install "$package"
for file in usr/lib/systemd/system/dio.service usr/share/man/man1/dio.1.gz \
    usr/share/man/man1/dio-serve.1.gz usr/share/bash-completion/completions/dio \
    usr/share/doc/dio/docs/production.md usr/share/doc/dio/conf/production.yaml; do
    [ -s "$root/$file" ] || fail "$file is not installed"
done
"$root/usr/bin/dio" check-config "$root/etc/dio/dio.yaml"

"$root/usr/bin/dio" mock --port 0 >engine.log 2>&1 &
started=$!
engine=$(await engine 'http://127[0-9.:]*')
"$root/usr/bin/dio-serve" serve --config "$root/etc/dio/dio.yaml" --backend "$engine" --port 0 \
    --runtime-dir "$root/run/dio" --state-file "$root/var/lib/dio/state" >gateway.log 2>&1 &
started="$started $!"
await gateway 'ready, pid' >/dev/null
gateway=$(await gateway 'listening on .*')
gateway=${gateway#listening on }
chat '"stream": false' | grep -q '"finish_reason"' || fail "no reply through the package"

engine_faults '"stall=2"'
chat '"stream": true' >stream.log &
stream=$!
await stream content >/dev/null
package_manager --install "$package"
upgraded=$(await dpkg 'upgraded: pid [0-9]*')
started="$started ${upgraded##* }"
engine_faults ''
wait "$stream" || fail "the upgrade cut the stream"
if grep -q '"error"' stream.log || ! grep -qF '[DONE]' stream.log; then
    fail "the stream is incomplete"
fi
chat '"stream": false' | grep -q '"finish_reason"' || fail "no reply after the upgrade"

package_manager --purge dio
for file in usr/bin/dio etc/dio/dio.yaml var/lib/dio; do
    [ ! -e "$root/$file" ] || fail "purging left $file"
done
echo "ok: installed, served, upgraded with a stream open, purged"
