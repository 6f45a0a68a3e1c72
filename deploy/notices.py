#!/usr/bin/env python3
"""Prints the licences of the crates inside the binary, which most of them ask to be passed on."""

import json
import subprocess
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
NOTICES = ("licen", "copying", "copyright", "notice")


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], cwd=REPOSITORY, text=True)


def main() -> None:
    tree = cargo("tree", "--package=dio", "--edges=normal,no-proc-macro", "--prefix=none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    crates_by_text: dict[str, list[str]] = {}
    for crate in json.loads(cargo("metadata", "--format-version=1"))["packages"]:
        if not crate["source"] or (crate["name"], f"v{crate['version']}") not in linked:
            continue
        files = sorted(Path(crate["manifest_path"]).parent.iterdir())
        texts = [
            file.read_text(errors="replace").strip()
            for file in files
            if file.is_file() and file.name.lower().startswith(NOTICES)
        ]
        for text in texts or [f"Licensed under {crate['license']}."]:
            crates_by_text.setdefault(text, []).append(f"{crate['name']} {crate['version']}")
    for text, crates in crates_by_text.items():
        print("=" * 80, ", ".join(crates), "", text, "", sep="\n")


if __name__ == "__main__":
    main()
