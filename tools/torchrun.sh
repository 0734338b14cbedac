#!/usr/bin/env bash
# torchrun.sh PROCESSES COMMAND ARGUMENT...: runs an mmsan command in that many processes a node.
# For several nodes, set NNODES, NODE_RANK, MASTER_ADDR and PORT on each of them.
set -euo pipefail
exec "${PYTHON:-python}" -m torch.distributed.run \
  --nnodes "${NNODES:-1}" --node_rank "${NODE_RANK:-0}" \
  --master_addr "${MASTER_ADDR:-127.0.0.1}" --master_port "${PORT:-29500}" \
  --nproc_per_node "$1" -m mmsan "${@:2}" --launcher pytorch
