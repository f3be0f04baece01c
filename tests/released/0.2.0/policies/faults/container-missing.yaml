# A pod's container is missing from the lists, though it runs. The kubelet takes it for dead, with the reason
# ContainerStatusUnknown, and starts a second copy.
apiVersion: criproxy/v1
kind: Fault
metadata:
  name: container-missing
spec:
  match:
    methods: [ListContainers, ListContainerStats]
    pods: [missing]
    containers: [app]
  reply:
    omit: true
