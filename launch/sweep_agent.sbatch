#!/usr/bin/env bash
# Runs a W&B agent. Each trial takes all of the job's nodes, and one that meets the time limit is resumed
# after the requeue. The arguments are those of `wandb agent`. Otherwise as one_node.sbatch.
#
#   sbatch --array=0-3 launch/sweep_agent.sbatch ENTITY/PROJECT/SWEEP_ID     four agents
#
#SBATCH --job-name=msml-agent
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
# shellcheck source=launch/common.sh
source "${DIST_MSML_LAUNCH:-launch}/common.sh"

export UNFINISHED_TRIAL=runs/.jobs/$SLURM_JOB_ID.trial BATCH_PID=$$

agent() {
  if [ -f "$UNFINISHED_TRIAL" ]; then
    supervise TERM bash "$UNFINISHED_TRIAL" || true # a trial that fails does not end the agent
  fi
  supervise TERM "$PYTHON" -m wandb agent --forward-signals "$@" || return
  [ -z "$STOPPING" ]
}
requeue_if_stopped agent "$@"
