# From the repository's root:
#
#   docker build -f deploy/docker/worker.Dockerfile -t elastic-comm-worker:0.1.0 .
#
# The CUDA libraries come with PyTorch's wheels, and the driver from the container runtime.

FROM python:3.12-bookworm AS build
ARG EXTRAS=torch,cuda13
WORKDIR /source
COPY pyproject.toml CMakeLists.txt README.md ./
COPY controller controller
COPY elastic_comm elastic_comm
COPY engine engine
COPY kernels kernels
COPY proto proto
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

FROM python:3.12-slim-bookworm
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --home-dir /tmp worker
COPY --from=build /opt/venv /opt/venv
COPY examples /opt/elastic-comm/examples
ENV PATH=/opt/venv/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
CMD ["elastic-comm", "demo"]
