#!/usr/bin/env bash
# Installs llama.cpp, Ollama, two small models, the client packages, Claude Code and Codex under
# $DIO_TEST_CACHE. What is already there is kept.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
cache=${DIO_TEST_CACHE:-$HOME/.cache/dio-tests}
mkdir -p "$cache"

if [[ ! -x $cache/engines/bin/llama-server || ! -x $cache/engines/bin/ollama ]]; then
    command -v micromamba >/dev/null || {
        echo "micromamba is needed to install llama.cpp and Ollama" >&2
        exit 1
    }
    micromamba create -q -y -p "$cache/engines" -c conda-forge 'llama.cpp=*=cpu*' 'ollama=*=cpu*'
fi

if ! cmp -s "$here/requirements.txt" "$cache/clients/requirements.txt"; then
    python3 -m venv "$cache/clients"
    "$cache/clients/bin/pip" install -q -r "$here/requirements.txt"
    cp "$here/requirements.txt" "$cache/clients/"
fi

if ! cmp -s "$here/package.json" "$cache/agents/installed.json"; then
    install -D -m 644 "$here/package.json" "$cache/agents/package.json"
    npm install --silent --no-audit --prefix "$cache/agents"
    cp "$here/package.json" "$cache/agents/installed.json"
fi

if [[ ! -f $cache/smol.gguf ]]; then
    # One by one, since a pattern needs the repository's listing, which not every mirror has.
    for file in config.json generation_config.json merges.txt model.safetensors \
        special_tokens_map.json tokenizer.json tokenizer_config.json vocab.json; do
        HF_HUB_DISABLE_TELEMETRY=1 "$cache/clients/bin/hf" download --quiet \
            HuggingFaceTB/SmolLM2-135M-Instruct "$file" --local-dir "$cache/weights"
    done
    "$cache/clients/bin/python" "$here/convert.py"
fi

if [[ ! -f $cache/granite.gguf || ! -f $cache/granite-first-layer.gguf ]]; then
    for file in config.json chat_template.jinja tokenizer.json model.safetensors; do
        HF_HUB_DISABLE_TELEMETRY=1 "$cache/clients/bin/hf" download --quiet \
            ibm-granite/granite-4.0-350m "$file" --local-dir "$cache/granite"
    done
    "$cache/clients/bin/python" "$here/convert_granite.py"
fi
