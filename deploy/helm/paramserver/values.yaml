# To change it later, run `paramserver resize` first, and confirm that with `resizedTo`.
servers: 2
# More servers, which start empty, for `paramserver resize` to add.
spares: 0
# How many servers the last resize left. It must equal `servers` to change that, or to lower `spares`.
resizedTo: null

# A second copy of each server, which takes over if the first is lost. Choose this at install.
standbys:
  enabled: false
  # A rank's two copies never share a value of this node label. "" lets them, as on a single node.
  topologyKey: kubernetes.io/hostname

image:
  # Build the Dockerfile, and push it to a registry of yours.
  repository: ""
  tag: ""  # by default, the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

token:
  # A Secret with the key `token`, and perhaps `read-token`. Without one, both are made once, and
  # kept over upgrades. `helm template` and Argo CD cannot keep them, and so need this.
  existingSecret: ""

tls:
  # Serve HTTPS, to callers and among the servers, from a Secret with `tls.crt` and `tls.key`. The
  # certificate must name the callers' Services, and *.NAME-peers.NAMESPACE.svc.CLUSTERDOMAIN.
  existingSecret: ""
  # The key in that Secret of the CA by which the servers trust each other. "" for a public CA.
  caKey: ca.crt

# An existing account, such as one that may write to the bucket. With standbys, it is given the Leases.
serviceAccountName: ""

# Each server's log and snapshots. Allow three times its tables, and 1 GiB. Tables on disk keep
# their rows here too: allow twice those, on a class with fast random reads.
data:
  size: 16Gi
  storageClassName: ""

# All servers must share one place: a bucket's URL, or a ReadWriteMany claim.
checkpoints:
  url: ""
  existingClaim: ""
  # Save on a timer, such as "1h": as deltas, with every nth one whole. Keep only the latest few.
  every: ""
  fullEvery: null
  keep: null

# Start from this checkpoint if the data volumes are empty.
restore: ""

# More flags of `paramserver serve`, and variables, such as a bucket's credentials.
extraArgs: []
env: []
envFrom: []

# The limits of `paramserver serve` follow the memory limit: of 4Gi, the tables get 2.5.
resources:
  requests: {cpu: "1", memory: 4Gi}
  limits: {memory: 4Gi}

# Read-only copies of the weights, behind the Service NAME-replicas. Each holds all servers' rows.
replicas:
  count: 0
  # bfloat16, float16 or int8, to hold rows in less memory. "" keeps each table's own type.
  dtype: ""
  # Names or patterns, such as ["items", "ads.*"]. [] is all tables.
  tables: []
  # The key in the token's Secret with which replicas call the servers, and callers call them.
  tokenKey: read-token
  # {} is the same as the servers'.
  resources: {}
  # Replicas do not get the servers' values of these names.
  extraArgs: []
  env: []
  nodeSelector: {}
  tolerations: []

clusterDomain: cluster.local
podAnnotations: {}
nodeSelector: {}
tolerations: []
