- name: growth never waits, and shrinking does
  pod: {labels: {example.com/resize: autoscaled}}
  old: {cpuRequest: 100m, memoryLimit: 1Gi}
  resizes:
  - new: {cpuRequest: 163m, memoryLimit: 2Gi}
    expect: Accepted
  - after: 1m
    new: {memoryLimit: 3Gi}
    expect: Accepted
  - after: 1m
    new: {cpuRequest: 126m}
    expect: Declined
    message: five minutes after its last resize
  - after: 4m
    new: {cpuRequest: 126m}
    expect: Accepted
- name: other pods shrink when they like
  old: {memoryLimit: 1Gi}
  sinceLastResize: 1s
  new: {memoryLimit: 512Mi}
  expect: Accepted
