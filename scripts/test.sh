#!/usr/bin/env bash
# Sets everything up, then runs ruff, mypy, import-linter and the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh
unset PYTHONDONTWRITEBYTECODE
source .venv/bin/activate
ruff check .
ruff format --check .
mypy
lint-imports --no-cache
python -m tests.support.stacks
pytest --numprocesses logical --maxprocesses 4 --dist worksteal "$@"
