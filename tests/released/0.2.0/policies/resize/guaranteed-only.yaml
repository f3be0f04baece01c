# Only pods of the Guaranteed class may be resized in place. It needs the API server.
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: guaranteed-only}
spec:
  validations:
  - expression: pod.qosClass == "Guaranteed"
    messageExpression: '"only Guaranteed pods may be resized, and this one is " + pod.qosClass'
