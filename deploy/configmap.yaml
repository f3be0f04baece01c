# Policies for every node that runs with --policy-configmap kube-system/criproxy. Each key is a file.
#
# To check a folder of policies and then publish it:
#   criproxy policy check my-policies/
#   kubectl -n kube-system create configmap criproxy --from-file=my-policies/ --dry-run=client -o yaml | kubectl apply -f -
apiVersion: v1
kind: ConfigMap
metadata:
  name: criproxy
  namespace: kube-system
data:
  pulls.yaml: |
    apiVersion: criproxy/v1
    kind: PullPolicy
    metadata: {name: default}
    spec:
      maxParallel: 6
      priorities:
      - match: {namespaces: [kube-system]}
        priority: 1000
      progress: {interval: 10s, podCondition: true}
  resizes.yaml: |
    apiVersion: criproxy/v1
    kind: ResizePolicy
    metadata: {name: 10-memory-headroom}
    spec:
      mode: Audit   # `criproxy resizes` shows what Enforce would decline
      validations:
      - expression: new.memoryLimit >= old.memoryLimit || new.memoryLimit >= usage.memory * 1.2
        message: too close to what the container uses now
