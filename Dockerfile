# Targets: control-plane (the default), worker-cpu and worker-gpu. See docs/compose.md.

ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS base
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
# An empty named volume takes its owner and mode from the folder that it is mounted on.
RUN groupadd --gid 10001 corral \
    && useradd --uid 10001 --gid corral --create-home --no-log-init corral \
    && install --directory --owner corral --group corral --mode 700 /secrets /data /models
COPY --chmod=755 docker/make_secrets.py /usr/local/bin/make-secrets
COPY --chmod=755 docker/with_secrets.py /usr/local/bin/with-secrets
COPY --chmod=755 docker/check_health.py /usr/local/bin/check-health
COPY constraints.txt /constraints.txt
WORKDIR /home/corral

FROM base AS wheel
RUN pip install --constraint /constraints.txt hatchling
COPY . /source
RUN pip wheel --no-deps --no-build-isolation --wheel-dir /wheel /source \
    && python3 /source/docker/list_requirements.py /source/pyproject.toml /requirements

# The targets share these packages. Corral itself comes last in each, so that a change to its code downloads nothing.
FROM base AS dependencies
COPY --from=wheel /requirements /requirements
RUN pip install --constraint /constraints.txt --requirement /requirements/corral.txt

FROM dependencies AS worker-cpu
# If empty, PyTorch comes from the same index as the other packages.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
RUN pip install --constraint /constraints.txt --no-deps ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch
RUN pip install --constraint /constraints.txt --requirement /requirements/worker.txt
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
ENV HF_HOME=/models CORRAL_HOST=0.0.0.0
USER 10001:10001
EXPOSE 50051
CMD ["with-secrets", "corral", "worker"]

# PyPI's PyTorch brings the CUDA libraries, and NVIDIA's container toolkit the driver.
FROM dependencies AS worker-gpu
# Triton builds its launchers from C as it runs.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists
RUN pip install --constraint /constraints.txt --requirement /requirements/worker.txt
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
ENV HF_HOME=/models CORRAL_HOST=0.0.0.0 NVIDIA_DRIVER_CAPABILITIES=compute,utility TRITON_HOME=/tmp
USER 10001:10001
EXPOSE 50051
CMD ["with-secrets", "corral", "worker"]

FROM dependencies AS control-plane
RUN pip install --constraint /constraints.txt \
    --requirement /requirements/kubernetes.txt --requirement /requirements/otel.txt
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
ENV CORRAL_DATA_DIR=/data CORRAL_HOST=0.0.0.0
USER 10001:10001
EXPOSE 30000
CMD ["with-secrets", "corral", "serve"]
