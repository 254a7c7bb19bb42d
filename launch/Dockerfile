# An image for kubernetes.yaml, or for any other container runtime. From the repository's root:
#
#   docker build -f launch/Dockerfile -t fsdp-convert .
#   docker run --rm --user "$(id -u):$(id -g)" -v "$PWD:/data" fsdp-convert run/checkpoint-500 --base BASE
#
# To keep the training job's torch and transformers, pass its image as --build-arg BASE_IMAGE=...
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

COPY pyproject.toml README.md LICENSE /src/
COPY fsdp_convert /src/fsdp_convert
RUN python -m pip install --no-cache-dir "/src[s3,gcs]"

# The image may run under any user id. That has no home folder, and no name, which torch asks for on import.
ENV HF_HOME=/data/huggingface USER=fsdp-convert
WORKDIR /data
ENTRYPOINT ["fsdp-convert"]
