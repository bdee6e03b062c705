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

# What `vllm download-kernels` runs, without starting vLLM where there is no GPU. The kernels are wheels in
# /opt/venv, and the second command holds that neither HOME nor FLASHINFER_WORKSPACE_BASE moves them.
RUN UV_NO_CONFIG=1 python -m flashinfer download-kernels \
    && HOME=/tmp/elsewhere FLASHINFER_WORKSPACE_BASE=/tmp/elsewhere python -c "from flashinfer.jit import env; \
assert env.FLASHINFER_AOT_PROVIDERS; \
assert all(own.is_relative_to('/opt/venv') for own in (env.FLASHINFER_CUBIN_DIR, *env.FLASHINFER_AOT_DIRS))" \
    && rm -rf /tmp/elsewhere

COPY README.md LICENSE ray.sub ./
COPY examples examples
COPY nemo_rl nemo_rl
# Without --inexact it would remove the kernels, which are not in the lock.
RUN uv sync --frozen --no-dev --inexact --no-editable --python /usr/bin/python3.12 && nemo-rl --help

# In a job, `uv run` uses this environment as it is.
ENV UV_NO_SYNC=1
