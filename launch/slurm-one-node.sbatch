#!/usr/bin/env bash
# Convert on one SLURM node, with a rank for each GPU.
#
#   sbatch [--gpus-per-node 8] launch/slurm-one-node.sbatch CKPT --base BASE -o OUT
#
# RANKS_PER_NODE  default: one for each GPU
# PYTHON          default: python3
#
#SBATCH --job-name=fsdp-convert
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=01:00:00
set -euo pipefail

# torchrun reads $ in an argument as a template, and $$ as one dollar sign.
arguments=("${@//\$/\$\$}")

# One node needs no srun, which would apply the memory and CPU binding of a training job that submitted this one.
exec "${PYTHON:-python3}" -m torch.distributed.run \
    --standalone --local-addr 127.0.0.1 --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    -m fsdp_convert "${arguments[@]}"
