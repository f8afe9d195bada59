# Targets: control-plane (the default), worker-cpu and worker-gpu. See docs/compose.md.

FROM python:3.11-slim AS base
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
COPY pyproject.toml README.md /source/
COPY common /source/common
COPY control_plane /source/control_plane
COPY migrations /source/migrations
COPY protos /source/protos
COPY web /source/web
COPY workers /source/workers
RUN pip wheel --no-deps --wheel-dir /wheel /source

# PyTorch has a layer of its own, so that a change to Corral does not download it again.
FROM base AS worker-cpu
RUN pip install --constraint /constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --constraint /constraints.txt "$(echo /wheel/*.whl)[worker]"
ENV HF_HOME=/models CORRAL_HOST=0.0.0.0
USER 10001:10001
EXPOSE 50051
CMD ["with-secrets", "corral", "worker"]

# PyPI's PyTorch brings the CUDA libraries, and NVIDIA's container toolkit the driver.
FROM base AS worker-gpu
# Triton builds its launchers from C as it runs.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists
RUN pip install --constraint /constraints.txt torch
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --constraint /constraints.txt "$(echo /wheel/*.whl)[worker]"
ENV HF_HOME=/models CORRAL_HOST=0.0.0.0 NVIDIA_DRIVER_CAPABILITIES=compute,utility TRITON_HOME=/tmp
USER 10001:10001
EXPOSE 50051
CMD ["with-secrets", "corral", "worker"]

FROM base AS control-plane
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --constraint /constraints.txt "$(echo /wheel/*.whl)[kubernetes,otel]"
ENV CORRAL_DATA_DIR=/data CORRAL_HOST=0.0.0.0
USER 10001:10001
EXPOSE 30000
CMD ["with-secrets", "corral", "serve"]
