#!/usr/bin/env bash
# Convert in one process on a SLURM node without GPUs. Storage sets the speed, so this suits most jobs.
#
#   sbatch launch/slurm-cpu.sbatch CKPT --base BASE -o OUT
#
# PYTHON  default: python3
#
#SBATCH --job-name=fsdp-convert
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=02:00:00
set -euo pipefail

unset RANK # a job that a training rank submits inherits torchrun's variables
export CUDA_VISIBLE_DEVICES=
exec srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "${PYTHON:-python3}" -m fsdp_convert "$@"
