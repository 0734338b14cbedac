#!/usr/bin/env bash
set -euo pipefail
[ $# -ge 3 ] || { echo "usage: $0 CONFIG CHECKPOINT PROCESSES [mmsan test's options]" >&2; exit 2; }
exec bash "$(dirname "$0")/torchrun.sh" "$3" test "$1" "$2" "${@:4}"
