# Nothing grows while tasks on the node wait for memory a tenth of the time or more. Shrinking always passes.
# The kubelet retries, so the growth goes through by itself once the pressure is gone.
# It needs /proc/pressure. Where the kernel has none, failurePolicy declines all growth.
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: memory-pressure}
spec:
  validations:
  - expression: |
      new.memoryLimit <= old.memoryLimit && new.cpuLimit <= old.cpuLimit && new.cpuRequest <= old.cpuRequest
      || node.pressure.memory < 10.0
    message: nothing may grow while the node is under memory pressure
