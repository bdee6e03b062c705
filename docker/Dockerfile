# The image for CONTAINER. From the repository's root:
#   docker build -f docker/Dockerfile -t nemo-rl .
#   enroot import -o nemo-rl.sqsh dockerd://nemo-rl
# The devel variant, because vLLM compiles some kernels as it starts.
ARG BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
FROM ${BASE}

# Triton needs Python's headers, NCCL the verbs libraries for InfiniBand, and the test suites git.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates git ibverbs-providers libibverbs1 librdmacm1 python3.12-dev python3.12-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3.12 -m venv /opt/uv \
    && /opt/uv/bin/pip install --no-cache-dir uv \
    && ln -s /opt/uv/bin/uv /usr/local/bin/uv

ENV UV_PROJECT_ENVIRONMENT=/opt/venv UV_NO_CACHE=1 PATH=/opt/venv/bin:$PATH
WORKDIR /opt/nemo-rl

# The dependencies have a layer of their own, which a change to the code leaves alone.
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-dev --no-install-project --python /usr/bin/python3.12

COPY README.md LICENSE ray.sub ./
COPY examples examples
COPY nemo_rl nemo_rl
RUN uv sync --frozen --no-dev --no-editable --python /usr/bin/python3.12 && nemo-rl --help

# In a job, `uv run` uses this environment as it is.
ENV UV_NO_SYNC=1
