# The doctor. BASE_IMAGE is any Debian or Ubuntu image; one that has Python needs 3.11 or later.
ARG BASE_IMAGE=docker.io/library/debian:12.12-slim

FROM ${BASE_IMAGE} AS runtime
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        libtcmalloc-minimal4 $(command -v python3 >/dev/null || echo python3) \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*

FROM runtime AS build
RUN python3 -c 'import ensurepip' 2>/dev/null || { apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        python3-venv ca-certificates; }
ARG TORCH_VERSION=2.13.0
ARG PIP_FIND_LINKS
ARG PIP_CERT
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY scripts/install_torch.py containers/doctor.lock ./
# The packages' own tests go, and so do torch's headers: there is no compiler.
RUN python3 -m venv /opt/venv \
    && python install_torch.py \
    && pip install --quiet --no-deps --require-hashes -r doctor.lock \
    && cd /opt/venv/lib/python*/site-packages \
    && rm -rf torch/test torch/include \
    && find torch/bin -type f ! -name torch_shm_manager -delete \
    && find sympy networkx -type d -name tests -prune -exec rm -rf {} +
COPY pyproject.toml README.md ./
COPY cpudoctor cpudoctor
RUN pip install --quiet --no-deps .

FROM runtime
ARG TORCH_VERSION=2.13.0
ARG BASE_IMAGE
ARG VERSION=unknown
ARG REVISION=unknown
LABEL org.opencontainers.image.title="cpudoctor" \
    org.opencontainers.image.description="Finds out why PyTorch is slow on a CPU (torch ${TORCH_VERSION})" \
    org.opencontainers.image.version="${VERSION}" \
    org.opencontainers.image.revision="${REVISION}" \
    org.opencontainers.image.base.name="${BASE_IMAGE}"
COPY --from=build /opt/venv /opt/venv
# /dev/shm is the one place that any user can write to under a read-only root.
ENV PATH=/opt/venv/bin:$PATH HOME=/dev/shm TMPDIR=/dev/shm
RUN groupadd --gid 10001 doctor && useradd --uid 10001 --gid 10001 --no-create-home --home-dir /dev/shm doctor
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
WORKDIR /tmp
ENTRYPOINT ["cpudoctor"]
CMD ["check"]
