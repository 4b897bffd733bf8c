# Gives each server of compose.yaml a hot standby:
#   PARAMSERVER_TOKEN=secret docker compose -f deploy/compose.yaml -f deploy/compose.standbys.yaml up --build
# Containers on its network call any of the four. From the host, call port 8000 or 8001.
x-environment: &environment
  PARAMSERVER_PEERS: http://server0:8000+http://standby0:8000,http://server1:8000+http://standby1:8000
  PARAMSERVER_COORDINATOR: http://etcd:2379/paramserver
  PARAMSERVER_READ_TOKEN: ${PARAMSERVER_READ_TOKEN:-}

x-copy: &copy
  depends_on: [etcd]
  networks: [default, coordinator]

services:
  server0:
    <<: *copy
    environment: {<<: *environment, PARAMSERVER_COPY: "0"}
  server1:
    <<: *copy
    environment: {<<: *environment, PARAMSERVER_COPY: "0"}
  standby0:
    <<: *copy
    # server1 has no port on the host to inherit.
    extends: {file: compose.yaml, service: server1}
    environment: {<<: *environment, PARAMSERVER_RANK: "0", PARAMSERVER_COPY: "1"}
    volumes: [standby0:/data]
    ports: ["127.0.0.1:8001:8000"]
  standby1:
    <<: *copy
    extends: {file: compose.yaml, service: server1}
    environment: {<<: *environment, PARAMSERVER_COPY: "1"}
    volumes: [standby1:/data]
  etcd:
    image: ${ETCD_IMAGE:-quay.io/coreos/etcd:v3.5.21}
    restart: unless-stopped
    command:
      - etcd
      - --data-dir=/data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
    # It asks for no password, so only the servers can reach it.
    networks: [coordinator]
    volumes: [etcd:/data]

networks:
  coordinator: {internal: true}

volumes:
  standby0:
  standby1:
  etcd:
