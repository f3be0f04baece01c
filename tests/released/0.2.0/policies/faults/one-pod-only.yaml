# No container can start in pods labelled `chaos: target` in the namespace `default`. Their neighbours start
# as ever, though StartContainer carries nothing but an ID.
apiVersion: criproxy/v1
kind: Fault
metadata:
  name: one-pod-only
spec:
  match:
    methods: [StartContainer]
    namespaces: [default]
    selector:
      matchLabels: {chaos: target}
  error:
    code: Internal
    message: this pod was picked on
