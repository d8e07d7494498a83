#!/usr/bin/env bash
# Trains with one process for each GPU of this machine, or RANKS_PER_NODE of them.
#
#   launch/torchrun.sh --config msml_mini episode.shots=5
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

count_ranks
meeting=(--standalone --local-addr=127.0.0.1)
if [ -n "${RENDEZVOUS:-}" ] && [ "${SLURM_JOB_NUM_NODES:-1}" -gt 1 ]; then
  meeting=(--nnodes="$SLURM_JOB_NUM_NODES" --rdzv-backend=c10d --rdzv-endpoint="$RENDEZVOUS"
    --rdzv-id="$SLURM_JOB_ID" --rdzv-conf="is_host=$((SLURM_NODEID == 0)),read_timeout=600"
    --local-addr="$(node_address)")
fi

torchrun() {
  trap '' USR1 # it would kill torchrun and leave the ranks behind
  exec "$PYTHON" -m torch.distributed.run "${meeting[@]}" --nproc-per-node="$RANKS" \
    --max-restarts="${MAX_RESTARTS:-0}" -m -- dist_msml.train "${@//\$/\$\$}" # torchrun reads $$ as $
}
supervise TERM torchrun "$@" || {
  status=$?
  mark failed
  exit "$status"
}
