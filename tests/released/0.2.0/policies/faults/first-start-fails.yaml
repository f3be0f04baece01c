# The first start of a container in the pod `false-start` fails. The kubelet tries again, and the pod runs.
apiVersion: criproxy/v1
kind: Fault
metadata:
  name: first-start-fails
spec:
  match:
    methods: [StartContainer]
    pods: [false-start]
  times: 1
  error:
    code: Internal
    message: the shim went away
