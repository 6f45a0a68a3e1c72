#!/bin/sh
# Builds the Debian package and prints its path.
#
#   deploy/deb/build.sh [BINARY [FOLDER]]
#
# BINARY defaults to a fresh release build, and FOLDER to target/deb. Needs dpkg-deb, readelf and python3.
# For a BINARY of another architecture, $NATIVE names one that runs here, to write the manual pages.
set -eu
umask 022

repository=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root
output=${2:-$repository/target/deb}

if [ $# -ge 1 ]; then
    binary=$1
else
    cargo build --release --locked --bin dio --manifest-path "$repository/Cargo.toml" \
        --target-dir "${CARGO_TARGET_DIR:-$repository/target}"
    binary=${CARGO_TARGET_DIR:-$repository/target}/release/dio
fi

add() { install -D -m 644 "$1" "$root/$2"; }

dio=${NATIVE:-$binary}
install -D -m 755 "$binary" "$root/usr/bin/dio"
ln -s dio "$root/usr/bin/dio-serve"
add "$repository/deploy/dio.service" usr/lib/systemd/system/dio.service
add "$repository/LICENSE" usr/share/doc/dio/copyright
"$repository/deploy/manual.sh" "$root/usr/share/doc/dio"
sed 's/#state_file:/state_file:/' "$repository/conf/dio.yaml" >"$work/dio.yaml"
add "$work/dio.yaml" etc/dio/dio.yaml

for completion in bash:bash-completion/completions/dio zsh:zsh/vendor-completions/_dio \
    fish:fish/vendor_completions.d/dio.fish; do
    "$dio" completions "${completion%%:*}" >"$work/completion"
    add "$work/completion" "usr/share/${completion#*:}"
done
manual=$root/usr/share/man/man1
mkdir -p "$manual"
"$dio" man "$manual"
gzip -9n "$manual"/*.1

# Read from the binary, since dpkg-shlibdeps knows only this machine's libraries.
elf=$(LC_ALL=C readelf --file-header --dynamic --version-info "$binary")
depends="libc6 (>= $(echo "$elf" | grep -o 'GLIBC_[0-9.]*' | cut -d_ -f2 | sort -V | tail -n 1))"
case $elf in *libgcc_s*) depends="$depends, libgcc-s1" ;; esac
case $elf in
*AArch64*) architecture=arm64 ;;
*X86-64*) architecture=amd64 ;;
*) architecture=$(dpkg --print-architecture) ;;
esac

mkdir "$root/DEBIAN"
version=$("$dio" version)
version=${version#dio }
cat >"$root/DEBIAN/control" <<CONTROL
Package: dio
Version: $version
Architecture: $architecture
Maintainer: The dio project
Installed-Size: $(du -sk "$root" | cut -f1)
Depends: $depends
Recommends: ca-certificates
Section: httpd
Priority: optional
Description: load balancer for LLM serving
 Stands in for an nginx upstream in front of LLM engines, and routes each
 request by what it has learned of every backend's speed and cache.
CONTROL
echo /etc/dio/dio.yaml >"$root/DEBIAN/conffiles"
(cd "$root" && find usr -type f -exec md5sum {} +) >"$root/DEBIAN/md5sums"
for script in postinst prerm postrm; do
    install -m 755 "$repository/deploy/deb/$script" "$root/DEBIAN/$script"
done

mkdir -p "$output"
package=$output/dio_${version}_$architecture.deb
dpkg-deb --root-owner-group -Zgzip --build "$root" "$package" >&2
echo "$package"
