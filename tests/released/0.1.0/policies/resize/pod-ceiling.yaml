# A ceiling on all of a pod's containers together. The kubelet honours a pod-level decline from 1.36.
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: pod-ceiling}
spec:
  scope: Pod
  # A pod that is older than criproxy has no known old size. That matters only above the ceiling, where
  # the right side of a rule is read, and there failurePolicy declines.
  failurePolicy: Fail
  validations:
  - expression: new.memoryLimit <= quantity("32Gi") || new.memoryLimit <= old.memoryLimit
    message: a pod may have at most 32Gi of memory
  - expression: new.cpuRequest <= quantity("16") || new.cpuRequest <= old.cpuRequest
    message: a pod may request at most 16 cores
