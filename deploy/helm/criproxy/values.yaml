image:
  # Where you pushed what `make image` built. Required.
  repository: ""
  # The chart's version, if left out.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets.
  pullSecrets: []

# The nodes that get criproxy, by their labels. A node that stops matching is restored.
nodeSelector: {}
tolerations:
- operator: Exists

# The policies of the whole fleet. Either a list of policies, or files by name, each as text or as a policy:
#   policies:
#     pulls.yaml: |
#       apiVersion: criproxy/v1
#       ...
# An edit restarts nothing.
policies:

# Flags of `criproxy serve`, as variables, such as CRIPROXY_LOG_LEVEL: debug.
env: {}

# As the options of `criproxy install`.
parallelPulls: true
failClosed: false
runtimeEndpoint: ""

# The program is kept in criproxy-releases, in this folder of each node. It must allow writing and running.
hostFolder: /opt

rollout:
  # A first install waits for a random time on each node: up to 2 s for each other node, and at most this.
  spread: 2m
  # A node is put back as it was unless the kubelet's calls pass, and it is Ready, within this time.
  verify: 90s
  # How many nodes are upgraded at once, and so how many a bad version reaches.
  maxUnavailable: 5%

# A port on each node's loopback, for the pod's readiness probe.
readyPort: 9737
priorityClassName: system-node-critical
# Of the pod. The daemon runs outside it.
resources:
  requests: {cpu: 5m, memory: 64Mi}

# These two need the Prometheus Operator. With podMonitor, metrics are served on each node's own address.
podMonitor:
  enabled: false
  port: 9736
  labels: {}
alerts:
  enabled: false
  labels: {}
# A ConfigMap, labelled for Grafana's sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
