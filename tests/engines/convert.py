"""Turns the downloaded weights into the 8-bit GGUF that both engines serve."""

import subprocess
import tempfile
from pathlib import Path

from servers import BIN, CACHE, MODEL, Ollama, ollama_cli


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Ollama(Path(folder)) as ollama:
        ollama.create("smol", CACHE / "weights")
        modelfile = ollama_cli(ollama, "show", "smol", "--modelfile").splitlines()
        blob = next(line.removeprefix("FROM ") for line in modelfile if line.startswith("FROM "))
        partial = MODEL.with_suffix(".partial")
        quantize = [str(BIN / "llama-quantize"), blob, str(partial), "Q8_0"]
        subprocess.run(quantize, check=True, capture_output=True)
        partial.rename(MODEL)


if __name__ == "__main__":
    main()
