# Containers with an image named `unreachable` wait with the reason RegistryUnavailable. The kubelet takes
# that reason only from the code Unknown and a message that starts with the word.
apiVersion: criproxy/v1
kind: Fault
metadata:
  name: registry-unavailable
spec:
  match:
    methods: [PullImage]
    images: ["*/unreachable:*"]
  error:
    code: Unknown
    message: RegistryUnavailable
