# The runtime makes the sandbox of the pod `lost-reply`, but the kubelet sees a time-out. The pod still runs.
apiVersion: criproxy/v1
kind: Fault
metadata:
  name: sandbox-reply-lost
spec:
  match:
    methods: [RunPodSandbox]
    pods: [lost-reply]
  when: After
  times: 1
  error:
    code: DeadlineExceeded
    message: context deadline exceeded
