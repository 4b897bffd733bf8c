# Adds read-only replicas to compose.yaml:
#   PARAMSERVER_TOKEN=secret PARAMSERVER_READ_TOKEN=reader \
#       docker compose -f deploy/compose.yaml -f deploy/compose.replicas.yaml up --build
# Containers on its network call http://replicas:8000, with the read token.
x-read-token: &read-token ${PARAMSERVER_READ_TOKEN:?set PARAMSERVER_READ_TOKEN to a second secret}

services:
  server0:
    environment: {PARAMSERVER_READ_TOKEN: *read-token}
  server1:
    environment: {PARAMSERVER_READ_TOKEN: *read-token}
  replicas:
    build: ..
    restart: unless-stopped
    deploy:
      replicas: ${REPLICAS:-2}
      resources:
        limits:
          memory: ${REPLICA_MEMORY:-4G}
    environment:
      PARAMSERVER_FOLLOW: http://server0:8000
      PARAMSERVER_FOLLOW_TABLES: ${REPLICA_TABLES:-}
      PARAMSERVER_FOLLOW_DTYPE: ${REPLICA_DTYPE:-}
      PARAMSERVER_FOLLOW_TOKEN: *read-token
      PARAMSERVER_TOKEN: *read-token
    # Each takes a free port of the host: see `docker compose port --index N replicas 8000`.
    ports: ["127.0.0.1::8000"]
