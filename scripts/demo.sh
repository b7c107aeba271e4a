#!/usr/bin/env bash
# Sets everything up, then shows check, rehearse, plan and three repairs of running jobs.
set -euo pipefail
cd "$(dirname "$0")/.."

echo "Setting up .venv. This takes a few minutes the first time."
scripts/setup.sh
.venv/bin/python -m tests.support.stacks trl deepspeed-old megatron-old
.venv/bin/python -m examples.demo
