# Cuts the open event stream, and the four that follow. After five ends, a kubelet with the EventedPLEG
# feature gate falls back to polling.
apiVersion: criproxy/v1
kind: Fault
metadata:
  name: event-stream-cut
spec:
  match:
    methods: [GetContainerEvents]
  times: 5
  stream:
    afterMessages: 0
    action: Fail
  error:
    code: Unavailable
    message: the event stream was cut
