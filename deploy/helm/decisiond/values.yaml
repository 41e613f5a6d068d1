# small: every replica holds every model.
# large: CPU-only fronts hold the tenants and routes, and each local model has its own Deployment behind HAProxy.
layout: small

# A decisiond configuration, without `host` and `port`. Pods take up a change without restarting.
config:
  models: {}

# A Secret of yours. It holds each variable that `config` names, and:
#   DECISIOND_METRICS_KEY  the only key that opens /metrics
#   DECISIOND_API_KEY      the callers' key, unless `config` has `tenants` or `auth: none`
#   DECISIOND_FRONT_KEY    in the large layout, the fronts' key to the backends
#   HF_TOKEN               optional, for gated models
keysSecret: decisiond-keys

# Built from deploy/Dockerfile and deploy/Dockerfile.cuda. A pod with GPUs runs the second.
images:
  cpu: decisiond:0.2.0
  cuda: decisiond:0.2.0-cuda
  proxy: haproxy:3.0-alpine
  pullPolicy: IfNotPresent
  pullSecrets: []

port: 8080
serviceType: ClusterIP
clusterDomain: cluster.local

# How long a stopping pod goes on serving, while it is taken out of the Services and the proxy.
unlistSeconds: 10

# The pods that hold models.
workers:
  replicas: 2
  # A model that names no `devices` has a worker on each.
  gpus: 0
  # Where GPUs need one, as on k3s.
  runtimeClassName: ""
  # The CPU limit sets the number of threads. Without GPUs, it is by default the request.
  resources:
    requests: {cpu: "2", memory: 6Gi}
  # How long loading and compiling may take, after the download.
  startupSeconds: 900
  # Downloads and compiled code are lost with their pod, unless this names a claim that all pods can write to.
  # It must not be mounted noexec.
  cacheClaim: ""
  # For models that are files.
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  autoscaling:
    enabled: false
    maxReplicas: 8
    # Per pod. It needs an adapter that serves decisiond_queue_tokens as a custom metric.
    queuedTokens: 4000

# In the large layout: by model, what differs from `workers`.
workersByModel: {}

front:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  autoscaling:
    enabled: false
    maxReplicas: 8
    cpuPercent: 70

proxy:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # A backend is passed over when it has more than this percentage of the mean number of requests in flight.
  loadBoundPercent: 400
  # ADDRESS:PORT. By default, the pod's own resolver.
  nameserver: ""

networkPolicy:
  enabled: true
  # Peers that may call the API. By default, this namespace.
  callers:
    - podSelector: {}
  # Peers that may scrape every gateway.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# Needs the Prometheus Operator's CRDs.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
