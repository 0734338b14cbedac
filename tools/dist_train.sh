#!/usr/bin/env bash
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 CONFIG PROCESSES [mmsan train's options]" >&2; exit 2; }
exec bash "$(dirname "$0")/torchrun.sh" "$2" train "$1" "${@:3}"
