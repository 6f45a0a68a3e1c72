# Builds a tag's files and container images, and keeps them as this run's artifacts.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  files:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag names this version
        run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - name: Install the tools
        run: |
          rustup toolchain install 1.95 --profile minimal --target aarch64-unknown-linux-gnu
          rustup default 1.95
          sudo apt-get update
          sudo apt-get install -y qemu-user libc6-arm64-cross
      - run: deploy/release.sh
      - run: tests/release.sh
      - uses: actions/upload-artifact@v4
        with:
          name: files
          path: target/dist
          if-no-files-found: error

  image:
    strategy:
      matrix:
        include:
          - { architecture: x86_64, runner: ubuntu-24.04 }
          - { architecture: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - name: Build the image, and start it
        shell: bash
        run: |
          image=dio:${GITHUB_REF_NAME#v}
          docker build -f deploy/Dockerfile -t "$image" .
          docker run --rm "$image" bench-smoke
          docker save "$image" | gzip >dio-image.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: image-${{ matrix.architecture }}
          path: dio-image.tar.gz
