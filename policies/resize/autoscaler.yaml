# For pods that the Vertical Pod Autoscaler resizes in its mode InPlace. Growth passes at once, and a patch that
# lowers a limit or a CPU request waits until the last resize is five minutes old.
# The autoscaler sends a pod no new patch while one stands declined, so use only rules that lift by themselves.
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: autoscaler}
spec:
  match:
    selector: {matchLabels: {example.com/resize: autoscaled}}
  failurePolicy: Ignore
  validations:
  - expression: |
      new.memoryLimit >= old.memoryLimit && new.cpuLimit >= old.cpuLimit && new.cpuRequest >= old.cpuRequest
      || sinceLastResize >= duration("5m")
    message: a pod may shrink five minutes after its last resize
