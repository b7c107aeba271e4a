#!/usr/bin/env bash
# Runs the GPU tests from a bare checkout, and prints their figures. Arguments go to pytest.
# It uses no network. The Python on PATH needs torch, transformers, accelerate and pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

environment=$(mktemp -d)
trap 'rm -rf "$environment"' EXIT
"${PYTHON:-python3}" -m tools.offline_environment "$environment"
"$environment/bin/python" -m pytest tests/gpu --confcutdir tests/gpu -p no:cacheprovider \
    -W ignore::pytest.PytestConfigWarning -v -rsP "$@"
