# Pulls of images named `broken` fail. The pod's Failed event carries the text, and the kubelet backs off.
apiVersion: criproxy/v1
kind: Fault
metadata:
  name: pull-fails
spec:
  match:
    methods: [PullImage]
    images: ["*/broken:*"]
  error:
    code: Unknown
    message: the registry fell over
