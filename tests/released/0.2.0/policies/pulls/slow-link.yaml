# For a node at the edge, behind a thin link and a registry that counts requests.
apiVersion: criproxy/v1
kind: PullPolicy
metadata: {name: slow-link}
spec:
  maxParallel: 3
  maxParallelLarge: 1
  largeAbove: 16Mi
  # Give up on a dead connection sooner, so that the kubelet tries again.
  stallTimeout: 2m
  registries:
  - {host: docker.io, maxParallel: 2}
