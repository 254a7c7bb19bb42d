#!/usr/bin/env bash
# Convert with several ranks on this machine.
#
#   launch/torchrun.sh CKPT --base BASE -o OUT
#
# RANKS_PER_NODE  default: one for each GPU, or 2 where there is none
# PYTHON          default: python3
set -euo pipefail

if [[ -z ${RANKS_PER_NODE:-} ]]; then
    if nvidia-smi --list-gpus >/dev/null 2>&1; then RANKS_PER_NODE=gpu; else RANKS_PER_NODE=2; fi
fi
# torchrun reads $ in an argument as a template, and $$ as one dollar sign.
arguments=("${@//\$/\$\$}")

exec "${PYTHON:-python3}" -m torch.distributed.run \
    --standalone --local-addr 127.0.0.1 --nproc-per-node "$RANKS_PER_NODE" \
    -m fsdp_convert "${arguments[@]}"
