# From the repository's root:
#
#   docker build -f deploy/docker/controller.Dockerfile -t elastic-comm-controller:0.1.0 .

FROM python:3.12-bookworm AS build
WORKDIR /source
COPY pyproject.toml CMakeLists.txt README.md ./
COPY controller controller
COPY elastic_comm elastic_comm
COPY engine engine
COPY kernels kernels
COPY proto proto
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir .

FROM python:3.12-slim-bookworm
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
USER 65532:65532
EXPOSE 7450
# It does not start before it has a token, such as from ELASTIC_COMM_TOKEN, or mutual TLS.
CMD ["elastic-comm", "controller", "--listen=0.0.0.0:7450"]
