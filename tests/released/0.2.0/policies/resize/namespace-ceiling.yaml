# A ceiling for each namespace. Each rule also accepts what doesn't grow, so a container that is over the
# ceiling already, or has no limit, can still shrink, and can still have its other resource resized.
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: ceiling-prod}
spec:
  match: {namespaces: [prod]}
  validations:
  - expression: new.memoryLimit <= old.memoryLimit || new.memoryLimit <= quantity("16Gi")
    message: in prod, memory above 16Gi needs a ticket
  - expression: new.cpuLimit <= old.cpuLimit || new.cpuLimit <= quantity("8")
    message: in prod, more than 8 cores need a ticket
---
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: ceiling-teams}
spec:
  match: {namespaces: ["team-*"]}
  validations:
  - expression: new.memoryLimit <= old.memoryLimit || new.memoryLimit <= quantity("4Gi")
    messageExpression: '"in " + pod.namespace + ", memory ends at 4Gi"'
  - expression: new.cpuLimit <= old.cpuLimit || new.cpuLimit <= quantity("2")
    messageExpression: '"in " + pod.namespace + ", CPU ends at 2 cores"'
