# `kubectl label pod NAME example.com/resize=frozen` stops a pod's resizes, and removing the label lets the
# waiting one through. That takes the API server. Without it, criproxy knows only the
# labels that the pod was created with.
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: freeze}
spec:
  match:
    selector: {matchLabels: {example.com/resize: frozen}}
  validations:
  - expression: "false"
    message: the pod is frozen; remove its label example.com/resize to resize it
