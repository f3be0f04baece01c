# The resize of the pod `resized` fails twice. Its PodResizeInProgress condition shows Error; then it completes.
apiVersion: criproxy/v1
kind: Fault
metadata:
  name: resize-fails-twice
spec:
  match:
    methods: [UpdateContainerResources]
    pods: [resized]
  times: 2
  error:
    code: Internal
    message: the cgroup is busy
