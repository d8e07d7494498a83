#!/usr/bin/env bash
# Trains under DeepSpeed's own launcher, with one process for each GPU of this machine.
# CUDA_VISIBLE_DEVICES chooses the GPUs, by number or UUID. RANKS_PER_NODE may give another number of processes.
#
#   launch/deepspeed.sh --config msml_mini deepspeed.config=launch/deepspeed.json
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

count_ranks
# The launcher reads CUDA_VISIBLE_DEVICES as numbers, and overwrites it. So it goes past it, to the ranks.
rank=(env ${CUDA_VISIBLE_DEVICES+"CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"} "$PYTHON" -u -m dist_msml.train)
port=$(free_port)
launcher() {
  trap '' USR1
  unset CUDA_VISIBLE_DEVICES
  exec "$PYTHON" -m deepspeed.launcher.runner --hostfile=/dev/null --master_port="$port" \
    --num_gpus="$RANKS" --no_python --no_local_rank "${rank[@]}" "$@" engine=deepspeed >&2
}
# The launcher passes no signal on, but its child, which starts the ranks, does.
pass_on() {
  pkill -"$1" -P "$2" || kill -s "$1" "$2"
}
supervise TERM launcher "$@"
