# From the repository's root:
#   docker build -f docker/Dockerfile -t rewardserve .
#   docker build -f docker/Dockerfile -t rewardserve --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu .
# The first is for GPUs: torch's own wheels carry CUDA, so no CUDA base image is needed.
# They are built for CUDA 13, which needs NVIDIA driver 580 or later, and does not support the V100.
FROM python:3.14-slim-bookworm

# bubblewrap is for the `tests` rule, and gcc for the kernels that Triton builds on a GPU.
# Debian keeps only the newest build of each, so a pinned one would soon be gone.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 rewardserve \
    && install --directory --owner rewardserve /home/rewardserve/.cache

WORKDIR /src
COPY constraints.txt ./
ARG TORCH_INDEX
# constraints.txt pins every version.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY pyproject.toml README.md LICENSE ./
COPY service service
COPY training training
RUN pip install --no-cache-dir --constraint constraints.txt .

USER 10001
WORKDIR /home/rewardserve
# With the second, an image that was built for a GPU and is given none refuses to start.
ENV REWARDSERVE_HOST=0.0.0.0 REWARDSERVE_IN_IMAGE=1
EXPOSE 8000
# The port opens once the models are loaded, which may take a long download.
HEALTHCHECK --interval=15s --start-period=30m \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health', timeout=10)"]
ENTRYPOINT ["rewardserve", "serve"]
CMD ["demo"]
