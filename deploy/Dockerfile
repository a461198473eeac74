# Build from the root of the tree: see docs/deploy.md.
ARG DEVICE=cpu

FROM python:3.11-slim-bookworm AS cpu
# PyTorch's index of CPU builds. Without it, x86-64 gets gigabytes of CUDA libraries.
ARG TORCH_INDEX
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch==2.13.0
RUN --mount=target=/source pip install --no-cache-dir ray==2.61.0 /source

# Its entry point, which stays, loads CANN's environment and then runs the command.
# The development image has the compilers that Triton-Ascend calls at run time.
FROM ascendai/cann:9.1.0-950-ubuntu22.04-py3.11-devel AS npu
ARG TORCH_INDEX
ARG TRITON_ASCEND_INDEX
RUN pip install --no-cache-dir --index-url "${TORCH_INDEX:?torch_npu needs a CPU build of torch}" \
        torch==2.7.1
# In one command, or pip would break the pins of whichever came first.
RUN --mount=target=/source pip install --no-cache-dir --extra-index-url "${TRITON_ASCEND_INDEX:?}" \
        triton-ascend==3.2.2 ray==2.61.0 '/source[npu]'
# Ray's home is a throwaway, and compiled kernels should outlast it.
ENV TRITON_HOME=/var/lib/embedserve

FROM ${DEVICE}
ARG DEVICE
# The Ascend driver's devices belong to HwHiAiUser, which is usually 1000.
RUN groupadd --gid 1000 embedserve \
    && useradd --uid 1000 --gid 1000 --create-home --home-dir /var/lib/embedserve embedserve
COPY deploy/embedserve.toml /etc/embedserve/
COPY deploy/ray-node /usr/local/bin/
ENV EMBEDSERVE_CONFIG=/etc/embedserve/embedserve.toml
ENV EMBEDSERVE_DEVICE=${DEVICE}
ENV EMBEDSERVE_METRICS_LISTEN=0.0.0.0:9464
USER 1000:1000
WORKDIR /var/lib/embedserve
VOLUME /var/lib/embedserve
EXPOSE 50051 9464
HEALTHCHECK --start-period=10m --interval=10s --timeout=5s \
    CMD ["python3", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/ready')"]
CMD ["embedserve", "serve"]
