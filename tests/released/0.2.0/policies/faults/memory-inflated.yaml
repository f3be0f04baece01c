# A pod's statistics report 64Gi of memory in use. The kubelet refuses to lower the pod's memory limit. Its
# summary, which metrics and evictions use, comes from cAdvisor unless PodAndContainerStatsFromCRI is on.
apiVersion: criproxy/v1
kind: Fault
metadata:
  name: memory-inflated
spec:
  match:
    methods: [ContainerStats, ListContainerStats, PodSandboxStats, ListPodSandboxStats]
    pods: [inflated]
  reply:
    set:
      memory.workingSetBytes: 64Gi   # of each container
      memory.usageBytes: 64Gi
      linux.memory.workingSetBytes: 64Gi   # of the pod
      linux.memory.usageBytes: 64Gi
      linux.containers.memory.workingSetBytes: 64Gi
      linux.containers.memory.usageBytes: 64Gi
