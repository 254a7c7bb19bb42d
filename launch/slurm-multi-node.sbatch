#!/usr/bin/env bash
# Convert on several SLURM nodes, from shared storage or from each node's own disk.
#
#   sbatch --nodes 4 launch/slurm-multi-node.sbatch CKPT --base BASE -o OUT
#
# For a node-local checkpoint, name the training nodes with --nodelist. The output appears on the first node.
#
# RANKS_PER_NODE  default: 1. With --gpus-per-node, set it to "gpu".
# MASTER_ADDR     default: the job's first node
# MASTER_PORT     default: derived from the job id, so that jobs on one node do not collide
# PYTHON          default: python3
#
#SBATCH --job-name=fsdp-convert
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=01:00:00
set -euo pipefail

if [[ -z ${MASTER_ADDR:-} ]]; then
    hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
    MASTER_ADDR=${hosts%%$'\n'*}
fi
# torchrun reads $ in an argument as a template, and $$ as one dollar sign.
arguments=("${@//\$/\$\$}")

# A fixed node rank keeps rank 0, which publishes, on the first node. An elastic rendezvous would not.
# shellcheck disable=SC2016  # SLURM_NODEID differs on each node, so the shell there expands it
exec srun --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 \
    bash -c 'exec "$0" -m torch.distributed.run --node-rank "$SLURM_NODEID" "$@"' "${PYTHON:-python3}" \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-1}" \
    --master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    -m fsdp_convert "${arguments[@]}"
