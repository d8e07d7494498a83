#!/usr/bin/env bash
# Trains under DeepSpeed's own launcher, with one process for each GPU of this machine, or RANKS_PER_NODE.
#
#   launch/deepspeed.sh --config msml_mini deepspeed.config=launch/deepspeed.json
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

port=$(free_port)
launcher() {
  trap '' USR1
  exec "$PYTHON" -m deepspeed.launcher.runner --hostfile=/dev/null --master_port="$port" \
    ${RANKS_PER_NODE:+--num_gpus="$RANKS_PER_NODE"} --module dist_msml.train "$@" engine=deepspeed >&2
}
# The launcher passes no signal on, but its child, which starts the ranks, does.
pass_on() {
  pkill -"$1" -P "$2" || kill -s "$1" "$2"
}
supervise TERM launcher "$@"
