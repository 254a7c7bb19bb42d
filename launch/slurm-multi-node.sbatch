#!/usr/bin/env bash
# Convert on several SLURM nodes, from shared storage or from each node's own disk.
#
#   sbatch --nodes 4 launch/slurm-multi-node.sbatch CKPT --base BASE -o OUT
#
# For a node-local checkpoint, name the training nodes with --nodelist. The output appears on the first node.
#
# RANKS_PER_NODE   default: 1. With --gpus-per-node, set it to "gpu".
# FIRST_NODE_ADDR  where the other nodes reach the first. default: its host name
# FIRST_NODE_PORT  default: derived from the job id, so that jobs on one node do not collide
# PYTHON           default: python3
#
#SBATCH --job-name=fsdp-convert
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=01:00:00
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
address=${FIRST_NODE_ADDR:-${hosts%%$'\n'*}}
port=${FIRST_NODE_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
cpus=${SLURM_CPUS_PER_TASK:-1}

# srun reads its options from variables, and a job that a training job submits inherits that job's: its memory, CPU
# binding and GPUs. srun needs only those that name this job and its cluster.
for name in "${!SLURM_@}" "${!SRUN_@}"; do
    [[ $name == SLURM_@(JOB_*|CONF*|*CLUSTER*) ]] || unset "$name"
done

# torchrun reads $ in an argument as a template, and $$ as one dollar sign.
arguments=("${@//\$/\$\$}")

# A fixed node rank keeps rank 0, which publishes, on the first node. An elastic rendezvous would not.
# shellcheck disable=SC2016  # SLURM_NODEID differs on each node, so the shell there expands it
exec srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpus-per-task="$cpus" --kill-on-bad-exit=1 \
    bash -c 'exec "$0" -m torch.distributed.run --node-rank "$SLURM_NODEID" "$@"' "${PYTHON:-python3}" \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-1}" \
    --master-addr "$address" --master-port "$port" \
    -m fsdp_convert "${arguments[@]}"
