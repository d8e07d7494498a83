#!/usr/bin/env bash
# Trains on several nodes, which must share the working directory. Otherwise as one_node.sbatch.
#
#   sbatch --nodes=4 launch/multi_node.sbatch --config msml_mini pretrain.ghost_batch=64 train.tasks_per_step=64
#
#SBATCH --job-name=msml
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
# shellcheck source=launch/common.sh
source "${DIST_MSML_LAUNCH:-launch}/common.sh"

requeue_if_stopped on_all_nodes "$@"
