# A container's status stays as it was when it was first asked for. Wait for the first hit, then let the
# container exit: the kubelet goes on calling it Running and Ready, and doesn't restart it.
apiVersion: criproxy/v1
kind: Fault
metadata:
  name: status-frozen
spec:
  match:
    methods: [ContainerStatus]
    pods: [frozen]
  reply:
    freeze: true
