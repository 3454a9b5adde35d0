# The doctor as another CPU would see it: `docker run cpudoctor-cpu no-avx`. x86-64 only.
ARG BASE_IMAGE=cpudoctor

FROM ${BASE_IMAGE}
USER 0
# The package holds an emulator for every architecture, and one is needed.
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends qemu-user \
    && find /usr/bin -name 'qemu-*' ! -name qemu-x86_64 -delete \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
COPY containers/as-cpu containers/emulated-python /usr/local/bin/
LABEL org.opencontainers.image.title="cpudoctor-cpu"
USER 10001:10001
ENTRYPOINT ["as-cpu"]
CMD ["no-avx"]
