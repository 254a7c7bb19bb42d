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

# A job that a training job submits inherits its variables. With torchrun's RANK the command would wait for other ranks,
# and srun, which one node does not need, would apply the training job's memory and CPU binding.
unset RANK
export CUDA_VISIBLE_DEVICES=
exec "${PYTHON:-python3}" -m fsdp_convert "$@"
