ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
ARG EXTRAS="--extra s3"
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir uv
WORKDIR /src
COPY pyproject.toml uv.lock README.md ./
COPY clients/python clients/python
COPY app app
RUN UV_PROJECT_ENVIRONMENT=/opt/paramserver /opt/uv/bin/uv sync \
    --locked --no-editable --no-cache --compile-bytecode --python python3 ${EXTRAS}

FROM ${BASE_IMAGE}
COPY --from=build /opt/paramserver /opt/paramserver
# Without a cache that it can write to, numba compiles at every start. OpenBLAS would start a thread
# for each of the host's CPUs, and the server has threads of its own.
ENV PATH=/opt/paramserver/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/paramserver \
    OPENBLAS_NUM_THREADS=1 \
    PARAMSERVER_HOST=0.0.0.0 \
    PARAMSERVER_PORT=8000
RUN useradd --uid 10001 --no-create-home paramserver \
    && install -d -o paramserver /var/cache/paramserver /data /checkpoints
USER 10001
RUN python -c "import paramserver.app.main"
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD python -c "import httpx; \
    httpx.get('http${PARAMSERVER_TLS_CERT:+s}://127.0.0.1:$PARAMSERVER_PORT/healthz', verify=False, trust_env=False).raise_for_status()"
ENTRYPOINT ["paramserver"]
CMD ["serve"]
