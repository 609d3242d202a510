# One image for the head and the GPU workers. From the repository's root:
#   docker build -f cluster/Dockerfile -t IMAGE .

# PyTorch's wheels bring their own CUDA libraries, so the base needs none.
FROM python:3.11-slim-bookworm

ARG RAY_VERSION=2.61.0
# Add what your jobs need, as in s3,hf,lightning,optuna.
ARG EXTRAS=s3

# KubeRay starts Ray with bash, which the base has, and some of its probes call wget.
# The cluster launcher copies files in with rsync, and its head reaches workers with ssh.
# Triton compiles C at run time, and PyTorch uses it on GPUs even without torch.compile.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# No virtual environment: the launcher's login shells reset PATH.
WORKDIR /opt/multiswag
COPY . .
# pip would only warn of an extra that does not exist.
RUN for extra in $(echo "${EXTRAS}" | tr , ' '); do \
        sed -n '/^\[project.optional-dependencies]/,/^\[/p' pyproject.toml | grep -q "^$extra = " \
            || { echo "EXTRAS: multiswag has no extra named $extra" >&2; exit 1; }; \
    done
# Keep pip, and the virtualenv that comes with Ray: `multiswag submit --pip` needs both.
RUN pip install --no-cache-dir ".[${EXTRAS}]" "ray==${RAY_VERSION}"
# The launcher's autoscaler needs boto3. The newest does not suit s3fs's botocore, and pip finds
# no solution if it is asked for both at once.
RUN pip install --no-cache-dir boto3 $(pip freeze | grep '^botocore==')

# The launcher mounts the token in ~/.ray as a file of its SSH user, whose id is usually 1000.
RUN useradd --create-home --uid 1000 --shell /bin/bash ray \
    && install --directory --owner ray --group ray /home/ray/.ray

# The launcher reads HOME from the image. Without the URL, Ray reports that reports are off.
ENV HOME=/home/ray \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# GKE mounts the GPU's driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# By number, or Kubernetes cannot tell that it is not root.
USER 1000
WORKDIR /home/ray

# No ENTRYPOINT: the launcher passes its own command.
CMD ["multiswag", "--help"]
