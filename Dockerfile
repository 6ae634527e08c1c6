ARG PYTHON_IMAGE=python:3.13-slim

FROM ${PYTHON_IMAGE} AS build
WORKDIR /source
# For compiling the request path. The final image has no compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
RUN python -m venv /opt/gateway/venv
COPY pyproject.toml hatch_build.py constraints.txt README.md LICENSE ./
COPY gateway gateway
RUN /opt/gateway/venv/bin/pip install --no-cache-dir --constraint constraints.txt '.[hybrid,otel]'
# With the vocabulary in the image, a running gateway downloads nothing.
RUN TIKTOKEN_CACHE_DIR=/opt/gateway/vocabulary /opt/gateway/venv/bin/python -c \
    "import tiktoken; tiktoken.get_encoding('o200k_base')"

FROM ${PYTHON_IMAGE}
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin gateway \
    && install -d -o gateway -g gateway -m 700 /var/lib/gateway
COPY --from=build /opt/gateway /opt/gateway
ENV PATH=/opt/gateway/venv/bin:$PATH \
    TIKTOKEN_CACHE_DIR=/opt/gateway/vocabulary \
    GATEWAY_HOST=0.0.0.0 \
    GATEWAY_PORT=8000 \
    GATEWAY_DATA_DIR=/var/lib/gateway \
    GATEWAY_LOG_FORMAT=json
USER 10001
EXPOSE 8000
# http.client, because urllib would send this to a company's HTTP_PROXY.
HEALTHCHECK --interval=10s --timeout=3s --start-period=15s CMD ["python", "-c", "import http.client as h, os, ssl; at = '127.0.0.1', int(os.environ['GATEWAY_PORT']); c = h.HTTPSConnection(*at, context=ssl._create_unverified_context()) if os.environ.get('GATEWAY_TLS_CERT') else h.HTTPConnection(*at); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["gateway"]
CMD ["serve"]
