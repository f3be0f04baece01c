# One resize may at most double or halve memory, and add at most one core, which catches a slipped unit.
# It starts in Audit mode: watch `criproxy resizes --declined` for a while, then remove that line.
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: largest-step}
spec:
  mode: Audit
  validations:
  - expression: new.memoryLimit <= old.memoryLimit * 2.0
    message: memory may at most double in one step
  # No limit is infinity, and half of that would forbid a first limit.
  - expression: new.memoryLimit >= old.memoryLimit / 2.0 || old.memoryLimit == double("inf")
    message: memory may at most halve in one step
  - expression: new.cpuRequest - old.cpuRequest <= quantity("1")
    message: the CPU request may grow by at most one core in one step
