#!/bin/sh
# Builds a release's files in target/dist, and publishes nothing: a wheel, a tarball and a Debian
# package for x86-64 and for ARM64, and their checksums. The three hold the same binary.
#
#   rustup target add x86_64-unknown-linux-gnu aarch64-unknown-linux-gnu
#   deploy/release.sh
#
# Needs python3 with venv, dpkg-deb and readelf. It installs maturin and zig in the target folder.
set -eu
umask 022

# RHEL 8's C library. zig links against it on any host, and maturin checks that nothing needs more.
oldest=manylinux_2_28

deploy=$(cd "$(dirname "$0")" && pwd)
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$deploy/../target}")
export CARGO_TARGET_DIR
tools=$CARGO_TARGET_DIR/release-tools
output=$CARGO_TARGET_DIR/dist
architectures='x86_64 aarch64'

for architecture in $architectures; do
    target=$architecture-unknown-linux-gnu
    if [ ! -d "$(rustc --print target-libdir --target "$target")" ]; then
        echo "Rust lacks a target. Run: rustup target add $target" >&2
        exit 1
    fi
done
python3 -m venv "$tools"
"$tools/bin/pip" install --quiet --disable-pip-version-check maturin==1.17.3 ziglang==0.15.2
PATH=$tools/bin:$PATH

binary_for() { echo "$CARGO_TARGET_DIR/$1-unknown-linux-gnu/release/dio"; }

rm -rf "$output"
"$deploy/notices.py" >"$deploy/wheel/LICENSE-THIRD-PARTY"
for architecture in $architectures; do
    (cd "$deploy/wheel" && maturin build --release --locked --zig --compatibility "$oldest" \
        --target "$architecture-unknown-linux-gnu" --out "$output")
done

NATIVE=$(binary_for "$(uname -m)")
export NATIVE
version=$("$NATIVE" version)
for architecture in $architectures; do
    "$deploy/deb/build.sh" "$(binary_for "$architecture")" "$output" >/dev/null
    name=dio-${version#dio }-$architecture-linux
    "$deploy/manual.sh" "$output/$name"
    install -m 755 "$(binary_for "$architecture")" "$output/$name/dio"
    tar -C "$output" --sort=name --owner=0 --group=0 --remove-files -czf "$output/$name.tar.gz" "$name"
done

cd "$output"
sha256sum -- *.deb *.tar.gz *.whl | tee SHA256SUMS
