# Pulls of images named `held-*` wait for `criproxy fault release pulls-held`. With two such pods,
# `criproxy fault list` shows two held calls under a parallel kubelet, and one under a serial one.
apiVersion: criproxy/v1
kind: Fault
metadata:
  name: pulls-held
spec:
  match:
    methods: [PullImage]
    images: ["*/held-*"]
  hold: true
