#!/usr/bin/env bash
# Trains under DeepSpeed's own launcher, with one process for each GPU of this machine.
# CUDA_VISIBLE_DEVICES chooses the GPUs; without it, RANKS_PER_NODE may give their number.
#
#   launch/deepspeed.sh --config msml_mini deepspeed.config=launch/deepspeed.json
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

count_ranks
# Given --num_gpus, DeepSpeed would take the first GPUs of the machine instead of the visible ones.
ranks=(--num_gpus="$RANKS")
[ -z "${CUDA_VISIBLE_DEVICES:-}" ] || ranks=()
port=$(free_port)
launcher() {
  trap '' USR1
  exec "$PYTHON" -m deepspeed.launcher.runner --hostfile=/dev/null --master_port="$port" \
    "${ranks[@]}" --module dist_msml.train "$@" engine=deepspeed >&2
}
# The launcher passes no signal on, but its child, which starts the ranks, does.
pass_on() {
  pkill -"$1" -P "$2" || kill -s "$1" "$2"
}
supervise TERM launcher "$@"
