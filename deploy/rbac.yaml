# Lets every node follow one ConfigMap: criproxy serve --policy-configmap kube-system/criproxy
#
# Nothing else needs a grant: a node may already watch itself and its pods, patch its labels and their
# status, read their pull secrets and write Events.
# Whoever may edit that ConfigMap sets the policies of the whole fleet.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: criproxy-policies
  namespace: kube-system
rules:
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [criproxy]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: criproxy-policies
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: criproxy-policies
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: system:nodes
