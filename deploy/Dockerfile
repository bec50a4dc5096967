# The demo. The probe is built in a stage that has a compiler, and runs in one that has none.
FROM python:3.11.9-slim-bookworm AS base
RUN pip install --no-cache-dir torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu \
 && pip install --no-cache-dir numpy prometheus-client pyyaml
WORKDIR /app
COPY obsrt obsrt
ENV OBSRT_CACHE_DIR=/app/cache PYTHONPATH=/app

FROM base AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ && python -m obsrt build

FROM base
COPY --from=build /app/cache cache
USER nobody
CMD ["python", "-m", "obsrt", "demo", "--host", "0.0.0.0"]
