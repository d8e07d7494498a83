#!/usr/bin/env bash
# A job array of seeds, or of the four MSML ablations for each seed. Otherwise as one_node.sbatch.
#
#   sbatch --array=0-4 launch/array.sbatch seeds --config msml_mini          seeds 0 to 4
#   sbatch --array=0-11 launch/array.sbatch ablations --config msml_mini     four ablations, seeds 0 to 2
#
#SBATCH --array=0-3
#SBATCH --job-name=msml-array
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

task=$SLURM_ARRAY_TASK_ID
case ${1:-} in
seeds)
  label=seed-$task
  varied=(seed="$task")
  ;;
ablations)
  names=(full no-stages no-stiefel neither)
  staged=(true false)
  geometries=(stiefel euclidean)
  label=${names[task % 4]}-seed-$((task / 4))
  varied=(seed=$((task / 4)) method.multi_stage="${staged[task % 2]}" method.geometry="${geometries[task / 2 % 2]}")
  ;;
*)
  echo "error: the first argument is 'seeds' or 'ablations', not '${1:-}'" >&2
  exit 2
  ;;
esac
shift

# Each task gets a folder of its own, inside run.dir if one is given.
folder=runs/array-$SLURM_ARRAY_JOB_ID
for argument in "$@"; do
  case $argument in run.dir=* | --run.dir=*) folder=${argument#*=} ;; esac
done
export WANDB_RUN_GROUP=${WANDB_RUN_GROUP:-${folder##*/}}
requeue_if_stopped on_all_nodes "$@" "${varied[@]}" run.dir="$folder/$label"
