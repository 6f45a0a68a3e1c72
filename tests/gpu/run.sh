#!/usr/bin/env bash
# Repeats dio's claims in front of your own vLLM, on one NVIDIA GPU. The models have random weights,
# so nothing is downloaded. Needs Linux and Python 3.11. `--help` lists the steps.
#
#   VLLM_PYTHON=/path/to/venv/bin/python tests/gpu/run.sh PATH/TO/dio [STEP...]
#   tests/gpu/run.sh PATH/TO/dio --simulated
set -euo pipefail

export PYTHONDONTWRITEBYTECODE=1 PATH=$PATH:/usr/sbin
exec python3 "$(dirname "$0")/suite.py" "$@"
