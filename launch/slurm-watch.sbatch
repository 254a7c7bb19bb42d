#!/usr/bin/env bash
# Convert each step of a training run as soon as it is saved, in a small job beside the training job.
#
#   sbatch --dependency after:TRAINING_JOB_ID launch/slurm-watch.sbatch RUN_FOLDER --base BASE -o OUT
#
# A job that is pre-empted is queued again, and skips the steps that it has converted.
#
# IDLE_TIMEOUT  seconds without a new step before the job ends; keep it above the time between saves. default: 7200
# PYTHON        default: python3
#
#SBATCH --job-name=fsdp-convert-watch
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# A job that a training job submits inherits its variables. With torchrun's RANK the command would wait for other ranks,
# and srun, which one node does not need, would apply the training job's memory and CPU binding.
unset RANK
export CUDA_VISIBLE_DEVICES=
exec "${PYTHON:-python3}" -m fsdp_convert watch --idle-timeout "${IDLE_TIMEOUT:-7200}" "$@"
