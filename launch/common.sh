# shellcheck shell=bash
# What the launch scripts share. docs/clusters.md describes them.

LAUNCH=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export DIST_MSML_LAUNCH=$LAUNCH
if [ -z "${PYTHON:-}" ]; then
  PYTHON=${LAUNCH%/*}/.venv/bin/python
  [ -x "$PYTHON" ] || PYTHON=python
fi
export PYTHON

# Why this SLURM job's ranks ended: every node adds "stopped" or "failed", and the first line decides.
# An exit status cannot say, because torchrun exits with 1 after a clean stop too.
MARKER=runs/.jobs/${SLURM_JOB_ID:-}.ended
mark() {
  if [ -n "${SLURM_JOB_ID:-}" ]; then
    mkdir -p "${MARKER%/*}" && echo "$1" >>"$MARKER"
  fi
}

# Sets RANKS to the number of processes for this machine, and shares its cores among them.
count_ranks() {
  local visible
  IFS=, read -ra visible <<<"${CUDA_VISIBLE_DEVICES:-}"
  # CUDA counts one MIG instance however many are listed. Each rank takes its own.
  [[ ${CUDA_VISIBLE_DEVICES:-} != *MIG-* ]] || local RANKS_PER_NODE=${RANKS_PER_NODE:-${#visible[@]}}
  RANKS=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-$("$PYTHON" -c 'import torch; print(torch.cuda.device_count())')}}
  RANKS=$((RANKS > 0 ? RANKS : 1))
  local cores=${SLURM_CPUS_PER_TASK:-$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)}
  export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > RANKS ? cores / RANKS : 1))}
}

node_address() {
  scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p'
}

free_port() {
  "$PYTHON" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

# supervise SIGNAL COMMAND...
# Runs COMMAND to its end and returns its status. The first TERM, USR1 or INT is passed on as SIGNAL.
supervise() {
  local signal=$1 child status=0
  shift
  [ -z "$STOPPING" ] || return 143
  "$@" &
  child=$!
  # `wait` returns early when a signal comes.
  [ -n "$STOPPING" ] || wait "$child" || status=$?
  if [ -n "$STOPPING" ]; then
    pass_on "$signal" "$child" 2>/dev/null || true
    while kill -0 "$child" 2>/dev/null; do wait "$child" || true; done
    status=0
    wait "$child" || status=$?
  fi
  return "$status"
}
pass_on() {
  kill -s "$1" "$2"
}
STOPPING=
trap 'STOPPING=yes; mark stopped' TERM USR1 INT

# on_all_nodes TRAINING_ARGUMENTS...
# Starts torchrun.sh on every node of this SLURM job. They meet at a free port of the node that runs this.
on_all_nodes() {
  rm -f "$MARKER"
  # --wait ends a node that hangs after another has ended, but leaves it the time to save.
  RENDEZVOUS=$(node_address):$(free_port) supervise USR1 \
    srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
    ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} --export=ALL --wait=60 \
    bash "$LAUNCH/torchrun.sh" "$@"
}

was_stopped() {
  [ -n "$STOPPING" ] || [ "$(head -n 1 "$MARKER" 2>/dev/null)" = stopped ]
}

# Puts this job back in the queue, unless it was cancelled or SLURM is doing so itself.
requeue() {
  [ "$(scontrol show job "$JOB" | sed -n 's/.*JobState=\([A-Z]*\).*/\1/p' | head -n 1)" = RUNNING ] || return 0
  if [ "${SLURM_RESTART_COUNT:-0}" -ge "${MAX_REQUEUES:-100}" ]; then
    echo "Not requeued again: MAX_REQUEUES is ${MAX_REQUEUES:-100}. docs/clusters.md says how to resume." >&2
    return 0
  fi
  echo "Requeueing job $JOB." >&2
  scontrol requeue "$JOB"
}
# The last task of an array shares its plain id with the whole array.
JOB=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID:-}}
JOB=${JOB:-${SLURM_JOB_ID:-}}

# requeue_if_stopped COMMAND...
# The body of a batch script. Returns COMMAND's status.
requeue_if_stopped() {
  local status=0
  "$@" || status=$?
  if [ "$status" -ne 0 ] && was_stopped; then
    requeue
  fi
  rm -f "$MARKER"
  return "$status"
}
