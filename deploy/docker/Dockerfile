# The relay alone, for routes that need no handler. From the top of the checkout:
#   docker build -f deploy/docker/Dockerfile --build-arg EXTRAS='[otel]' -t outbox-relay .
FROM python:3.13-slim AS build
ARG EXTRAS=""
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY pool pool
COPY relay relay
COPY sql sql
RUN python -m venv /opt/relay && /opt/relay/bin/pip install --no-cache-dir ".${EXTRAS}"

FROM python:3.13-slim
COPY --from=build /opt/relay /opt/relay
ENV PATH="/opt/relay/bin:$PATH" RELAY_HEALTH__PORT=8080
# Mount relay.toml here, or give every setting as a variable.
WORKDIR /etc/relay
USER 10001
EXPOSE 8080
HEALTHCHECK CMD ["python", "-c", "import os, urllib.request as web; web.build_opener(web.ProxyHandler({})).open('http://127.0.0.1:' + os.environ['RELAY_HEALTH__PORT'] + '/health/live')"]
CMD ["relay", "run"]
