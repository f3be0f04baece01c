# A running container is reported as killed. The kubelet starts a second copy beside the first. It asks for a
# status only when the list has changed, so both must lie.
apiVersion: criproxy/v1
kind: Fault
metadata:
  name: looks-dead
spec:
  match:
    methods: [ContainerStatus, ListContainers]
    pods: [looks-dead]
  reply:
    set:
      state: CONTAINER_EXITED   # in the status, and in the list
      status.exitCode: 137
      status.reason: OOMKilled
      status.finishedAt: now   # the kubelet's back-off counts from this
