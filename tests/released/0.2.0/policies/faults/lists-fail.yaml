# Stop the kubelet, apply this, and start it: for its first 2 s it can't list anything. Running pods are
# untouched. The lists must be named, since a wildcard spares them.
apiVersion: criproxy/v1
kind: Fault
metadata:
  name: lists-fail
spec:
  match:
    methods: [ListPodSandbox, ListContainers]
  expiresAfterFirstHit: 2s
  error:
    code: Unavailable
    message: the runtime is not ready
