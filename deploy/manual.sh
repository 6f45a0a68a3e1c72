#!/bin/sh
# Copies the manual into FOLDER, with the files that it links to, laid out so that its links hold.
#
#   deploy/manual.sh FOLDER
set -eu

mkdir -p "$1"
folder=$(cd "$1" && pwd)
cd "$(dirname "$0")/.."
cp -R --parents --no-preserve=mode README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs conf examples \
    deploy/dio.service deploy/*.yaml deploy/helm deploy/monitoring "$folder"
deploy/notices.py >"$folder/LICENSE-THIRD-PARTY"
