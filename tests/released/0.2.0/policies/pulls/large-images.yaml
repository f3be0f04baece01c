# For nodes that pull images of many gigabytes beside ordinary ones.
apiVersion: criproxy/v1
kind: PullPolicy
metadata: {name: large-images}
spec:
  # One large download has the link, the smallest first. Small images pass it.
  maxParallelLarge: 1
  largeAbove: 500Mi
  queueTimeout: 3h
  # Leave some disk to the pods that are running.
  maxIOPressure: 60
  priorities:
  # The first rule that matches counts. A pod that none matches keeps its own priority.
  - match: {namespaces: [kube-system]}
    priority: 2000000000
  - match: {selector: {matchLabels: {workload: batch}}}
    priority: -10
  # A pod that pulls gets the condition criproxy/ImagesPulled. Others never do.
  progress: {interval: 15s, podCondition: true}
