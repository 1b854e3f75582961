# kvflow on top of BASE, which is any Debian or Ubuntu image with Python 3.11 or later, its headers and pip.
# Build it from the root of the checkout: docs/kubernetes.md has the commands.
ARG BASE=python:3.12-slim-bookworm

# The extension is compiled on the same base, so that it fits that Python and that libstdc++.
FROM ${BASE} AS build
USER 0
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends g++
COPY . /source
RUN python3 -m pip wheel --no-deps --wheel-dir /wheels /source

FROM ${BASE}
USER 0
# kvflow opens these at run time: OpenSSL to encrypt, and rdma-core if the pod has an RDMA device.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends libssl3 ibverbs-providers \
    && rm -r /var/lib/apt/lists/*
COPY --from=build /wheels /wheels
RUN python3 -m pip install --no-cache-dir /wheels/*.whl && rm -r /wheels
USER 2000:0
ENTRYPOINT []
CMD ["kvflow", "--help"]
