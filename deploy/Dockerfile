# Build from the repository's root: docker build -f deploy/Dockerfile -t samebits .
# torch's wheels bring CUDA and NCCL, so only the driver comes from the host.
FROM python:3.12-slim

# Triton compiles its launchers with gcc, and KubeRay's probes call wget.
# Without the verbs libraries, NCCL passes over InfiniBand and RoCE, and uses TCP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# The releases that the GPU tests ran on, in a layer that outlives edits of the source.
RUN pip install --no-cache-dir "torch==2.11.*" "ray[serve]==2.61.0"

COPY pyproject.toml README.md /src/
COPY samebits /src/samebits
COPY cluster /src/cluster
COPY deploy /src/deploy
COPY kernels /src/kernels
COPY workers /src/workers
RUN pip install --no-cache-dir /src && rm -rf /src && samebits --help

RUN useradd --create-home --uid 1000 samebits
USER 1000
WORKDIR /home/samebits
# One volume at .cache keeps the models and the compiled kernels.
ENV TRITON_CACHE_DIR=/home/samebits/.cache/triton NUMBA_CACHE_DIR=/home/samebits/.cache/numba
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
RUN mkdir -p .cache/huggingface

EXPOSE 8000
CMD ["samebits", "serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]
