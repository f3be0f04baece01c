# At most 8Gi of memory for each core. Where a container has no limit, its request counts. It needs the API server.
# The rule reads `target`, since `new` would show it the size in between: the new memory with the old CPU.
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: memory-per-core}
spec:
  validations:
  - expression: |
      (target.memoryLimit < double("inf") ? target.memoryLimit : target.memoryRequest) <=
      (target.cpuLimit < double("inf") ? target.cpuLimit : target.cpuRequest) * quantity("8Gi")
    message: a container may have at most 8Gi of memory for each core
