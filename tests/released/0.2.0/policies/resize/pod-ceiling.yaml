# A ceiling on all of a pod's containers together.
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: pod-ceiling}
spec:
  scope: Pod
  # Without the API server, this holds only from kubelet 1.36, and a pod that is older than criproxy has no
  # known old size. Above the ceiling, failurePolicy then declines.
  failurePolicy: Fail
  validations:
  - expression: new.memoryLimit <= quantity("32Gi") || new.memoryLimit <= old.memoryLimit
    message: a pod may have at most 32Gi of memory
  - expression: new.cpuRequest <= quantity("16") || new.cpuRequest <= old.cpuRequest
    message: a pod may request at most 16 cores
