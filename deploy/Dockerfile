# From the repository's root:
#   docker build --file deploy/Dockerfile --build-arg PLATFORM=cpu --tag manyrail .
# PLATFORM is cpu, cuda, rocm or xpu. See docs/deployment.md.
ARG PLATFORM=cpu

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/manyrail/bin:$PATH

# Each platform's build of torch. PyPI's own is the one for CUDA.
FROM base AS for-cpu
ENV PLATFORM_INDEX=https://download.pytorch.org/whl/cpu
FROM base AS for-cuda
ENV PLATFORM_INDEX=https://pypi.org/simple
FROM base AS for-rocm
ENV PLATFORM_INDEX=https://download.pytorch.org/whl/rocm7.2
FROM base AS for-xpu
ENV PLATFORM_INDEX=https://download.pytorch.org/whl/xpu

FROM for-${PLATFORM} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
ENV PIP_NO_CACHE_DIR=1
WORKDIR /src
# torch comes first, so that a change to the sources does not download it again. The pins of its
# dependencies are PyPI's, and so are applied in the next step.
ARG TORCH_INDEX
COPY constraints.txt .
RUN python -m venv /opt/manyrail \
    && pip install --index-url "${TORCH_INDEX:-$PLATFORM_INDEX}" "$(grep '^torch==' constraints.txt)"
COPY . .
# An install without its kernels succeeds, and is slow. An image must not be: this import fails then.
RUN pip install --constraint constraints.txt . \
    && python -c "import manyrail_kernels_cpu as kernels; print(kernels.usable_isas())"

FROM base AS runtime
ARG PLATFORM
# Triton compiles its launchers as it runs, so a GPU's image needs a compiler too.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 tini $([ "$PLATFORM" = cpu ] || echo g++) \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 manyrail \
    && install --directory --owner manyrail /cache
COPY --from=build /opt/manyrail /opt/manyrail
COPY deploy/entrypoint.sh deploy/healthcheck.py /opt/manyrail/
# The volume keeps models and compiled kernels: Triton's, and by XDG_CACHE_HOME the Intel driver's.
ENV IMAGE_PLATFORM=$PLATFORM HF_HOME=/cache TRITON_CACHE_DIR=/cache/triton XDG_CACHE_HOME=/cache
USER 1000
WORKDIR /home/manyrail
VOLUME /cache
EXPOSE 8000
# The start period leaves time to download a model, and to compile its kernels.
HEALTHCHECK --start-period=10m --timeout=10s \
    CMD ["python", "/opt/manyrail/healthcheck.py", "8000"]
ENTRYPOINT ["tini", "--", "sh", "/opt/manyrail/entrypoint.sh"]
