#!/usr/bin/env bash
# Makes .venv with trainguard and the frameworks that the demo and the tests run. Needs no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."

[[ -x .venv/bin/python ]] || "${PYTHON:-python3}" -m venv .venv
install() {
    echo "Installing $1"
    .venv/bin/python -m pip install --quiet "${@:2}"
}

# torch goes first, so that no framework picks another build of it.
install "torch (1 of 4)" torch==2.13.0
install "transformers, Accelerate and the test tools (2 of 4)" -r tests/requirements.txt
DS_ACCELERATOR=cpu install "DeepSpeed (3 of 4)" --no-build-isolation deepspeed==0.20.4
install "trainguard (4 of 4)" --no-build-isolation --editable .
