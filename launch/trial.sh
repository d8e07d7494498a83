#!/usr/bin/env bash
# The command of a sweep's trial: one W&B run, with the same arguments on every rank and node.
set -euo pipefail
[ -n "${UNFINISHED_TRIAL:-}" ] || exec bash "$(dirname "$0")/torchrun.sh" "$@"

# Under sweep_agent.sbatch. Until the trial ends, a script that starts it again is kept for the requeued job.
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
mkdir -p "${UNFINISHED_TRIAL%/*}"
again=(env)
for name in WANDB_{RUN_ID,SWEEP_ID,SWEEP_PARAM_PATH,ENTITY,PROJECT}; do
  [ -z "${!name:-}" ] || again+=("$name=${!name}")
done
printf '%q ' exec "${again[@]}" bash "$LAUNCH/trial.sh" "$@" >"$UNFINISHED_TRIAL.new"
mv "$UNFINISHED_TRIAL.new" "$UNFINISHED_TRIAL"

status=0
on_all_nodes "$@" || status=$?
if [ "$status" -eq 0 ] || ! was_stopped; then
  rm -f "$UNFINISHED_TRIAL" "$MARKER"
elif [ -z "$STOPPING" ]; then
  kill -USR1 "$BATCH_PID" # SLURM signalled the ranks alone: the agent must not take another trial
fi
exit "$status"
