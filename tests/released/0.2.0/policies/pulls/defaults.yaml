# Every field at its default. These values also hold with no PullPolicy at all.
# There is at most one PullPolicy, so take one file of this folder.
apiVersion: criproxy/v1
kind: PullPolicy
metadata: {name: default}
spec:
  # Left out or null, these three let criproxy adapt to the link. A number is a hard limit.
  maxParallel: null       # pulls at the runtime at once; 1 is serial
  maxParallelLarge: null  # how many of those may be large downloads
  largeAbove: null        # counts only the bytes that the node lacks; 100Mi beside maxParallelLarge
  preempt: true         # false never pauses a pull that a pod waits for
  prefetch: true        # fetch a new pod's images before the kubelet asks
  diskGuard: true       # refuse an image that is sure not to fit
  maxImageSize: null    # compressed
  queueTimeout: 1h
  stallTimeout: 5m      # no new byte where some are due; 0s is off
  pullTimeout: 0s       # time at the runtime; 0s is off
  maxIOPressure: null   # a percentage, above which pulls go one at a time
  registries: []
  priorities: []
  progress: {interval: 10s, podCondition: false}
