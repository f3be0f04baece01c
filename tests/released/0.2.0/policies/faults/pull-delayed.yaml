# Pulls of images named `slow` start 5 to 6 s late. The pod runs, later.
apiVersion: criproxy/v1
kind: Fault
metadata:
  name: pull-delayed
spec:
  match:
    methods: [PullImage]
    images: ["*/slow:*"]
  delay: 5s
  jitter: 1s
