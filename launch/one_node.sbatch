#!/usr/bin/env bash
# Trains on one node. The job saves before its time limit, requeues itself and resumes.
# Submit it from the folder that holds launch/, or set DIST_MSML_LAUNCH to this folder.
# Options to sbatch override those below.
#
#   sbatch --gres=gpu:4 launch/one_node.sbatch --config msml_mini episode.shots=5
#
#SBATCH --job-name=msml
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

requeue_if_stopped on_all_nodes "$@"
