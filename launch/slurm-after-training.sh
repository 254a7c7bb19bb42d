#!/usr/bin/env bash
# Queue a conversion that starts when a training job succeeds, and print the new job's id.
#
#   launch/slurm-after-training.sh "$(sbatch --parsable train.sbatch)" RUN_FOLDER --base BASE -o OUT
#
# JOB_SCRIPT  default: slurm-cpu.sbatch, beside this file
# DEPENDENCY  default: afterok. With afterany, a run that hit its time limit is converted too.
# sbatch's own variables, such as SBATCH_PARTITION and SBATCH_ACCOUNT, apply.
set -euo pipefail

if [[ $# -lt 2 || ! $1 =~ ^[0-9][0-9_]*(\;.+)?$ ]]; then
    echo "usage: $0 TRAINING_JOB_ID CKPT [fsdp-convert options]" >&2
    exit 2
fi
IFS=';' read -r job cluster <<<"$1" # sbatch --parsable appends ";cluster" to a job on another cluster
shift

exec sbatch --parsable ${cluster:+"--clusters=$cluster"} --dependency="${DEPENDENCY:-afterok}:$job" --kill-on-invalid-dep=yes \
    "${JOB_SCRIPT:-$(dirname "${BASH_SOURCE[0]}")/slurm-cpu.sbatch}" "$@"
