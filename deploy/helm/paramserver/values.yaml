# A data volume belongs to one rank of one count. To change the count, save a checkpoint, and
# install a new release with `restore`.
servers: 2

image:
  # Build the Dockerfile, and push it to a registry of yours.
  repository: ""
  tag: ""  # by default, the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

token:
  # A Secret with the key `token`, and perhaps `read-token`. Without one, both are made once, and
  # kept over upgrades.
  existingSecret: ""

# Each server's log and snapshots. Allow three times its tables, and 1 GiB.
data:
  size: 16Gi
  storageClassName: ""

# All servers must share one place: a bucket's URL, or a ReadWriteMany claim.
checkpoints:
  url: ""
  existingClaim: ""

# Start from this checkpoint if the data volumes are empty.
restore: ""

# More flags of `paramserver serve`, and variables, such as a bucket's credentials.
extraArgs: []
env: []
envFrom: []

resources:
  requests: {cpu: "1", memory: 4Gi}
  limits: {memory: 4Gi}

clusterDomain: cluster.local
podAnnotations: {}
nodeSelector: {}
tolerations: []
