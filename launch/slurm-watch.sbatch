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

unset RANK # a job that a training rank submits inherits torchrun's variables
export CUDA_VISIBLE_DEVICES=
exec srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "${PYTHON:-python3}" -m fsdp_convert watch \
    --idle-timeout "${IDLE_TIMEOUT:-7200}" "$@"
