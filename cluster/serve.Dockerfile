# A predictor and its service, for CPUs. From the repository's root:
#   docker build -f cluster/serve.Dockerfile --build-context model=MODEL -t IMAGE .
#   docker run -p 127.0.0.1:8000:8000 -e MULTISWAG_TOKEN IMAGE
FROM python:3.11-slim-bookworm

# rayservice.yaml needs ray-serve in place of serve. A Hugging Face model needs hf too.
ARG EXTRAS=serve
ARG RAY_VERSION=2.61.0
# For GPUs, give https://pypi.org/simple.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu

# Some of KubeRay's probes call wget. On a GPU, PyTorch has Triton compile C at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

RUN pip install --no-cache-dir --index-url "${TORCH_INDEX}" torch torchvision
WORKDIR /opt/multiswag
COPY . .
# pip would only warn of an extra that does not exist.
RUN for extra in $(echo "${EXTRAS}" | tr , ' '); do \
        sed -n '/^\[project.optional-dependencies]/,/^\[/p' pyproject.toml | grep -q "^$extra = " \
            || { echo "EXTRAS: multiswag has no extra named $extra" >&2; exit 1; }; \
    done
RUN pip install --no-cache-dir ".[${EXTRAS}]" "ray==${RAY_VERSION}"

RUN useradd --create-home --uid 1000 --shell /bin/bash ray
COPY --from=model --chown=1000 . /model

ENV HOME=/home/ray \
    HF_HUB_OFFLINE=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# GKE mounts the GPU's driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# By number, or Kubernetes cannot tell that it is not root.
USER 1000
WORKDIR /home/ray

EXPOSE 8000
HEALTHCHECK --start-period=120s CMD ["wget", "-q", "-O", "/dev/null", "http://127.0.0.1:8000/health"]
# Without MULTISWAG_TOKEN this refuses to start.
# No shell in between, so that SIGTERM reaches the service. No ENTRYPOINT: KubeRay passes a command.
CMD ["multiswag", "serve", "/model", "--host", "0.0.0.0", "--port", "8000"]
