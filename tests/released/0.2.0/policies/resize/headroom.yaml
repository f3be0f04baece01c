# Don't lower a limit to just above what the container is using. Admission control can't see that.
# The kubelet retries, so a declined resize goes through by itself once usage has dropped.
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: headroom}
spec:
  validations:
  # The left side settles every other resize, so usage is fetched only for a shrink.
  - expression: new.memoryLimit >= old.memoryLimit || new.memoryLimit >= usage.memory * 1.2
    messageExpression: >-
      "it uses " + formatMemory(usage.memory) + ", so its limit must be at least " +
      formatMemory(usage.memory * 1.2)
  - expression: new.cpuLimit >= old.cpuLimit || new.cpuLimit >= usage.cpu
    messageExpression: '"it uses " + formatCpu(usage.cpu) + " of CPU, and would be throttled"'
