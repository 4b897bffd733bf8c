# Two servers:  PARAMSERVER_TOKEN=secret docker compose -f deploy/compose.yaml up --build
# Containers on its network call http://server0:8000. From the host, call http://127.0.0.1:8000,
# and give the Python client direct=False.
name: paramserver

x-environment: &environment
  PARAMSERVER_PEERS: http://server0:8000,http://server1:8000
  PARAMSERVER_TOKEN: ${PARAMSERVER_TOKEN:?set PARAMSERVER_TOKEN to a secret of your own}
  PARAMSERVER_DATA_DIR: /data
  PARAMSERVER_CHECKPOINT_DIR: /checkpoints

x-server: &server
  build: ..
  restart: unless-stopped
  stop_grace_period: 60s

services:
  server0:
    <<: *server
    environment: {<<: *environment, PARAMSERVER_RANK: "0"}
    volumes: [data0:/data, checkpoints:/checkpoints]
    ports: ["127.0.0.1:8000:8000"]
  server1:
    <<: *server
    environment: {<<: *environment, PARAMSERVER_RANK: "1"}
    volumes: [data1:/data, checkpoints:/checkpoints]

volumes:
  data0:
  data1:
  checkpoints:
