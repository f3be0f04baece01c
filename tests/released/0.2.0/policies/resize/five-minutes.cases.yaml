- name: one whole patch passes, and the next must wait
  old: {cpuLimit: 1, memoryLimit: 1Gi}
  resizes:
  - new: {cpuLimit: 2, memoryLimit: 2Gi}
    expect: Accepted
  - after: 1m
    new: {cpuLimit: 3}
    expect: Declined
    message: once in five minutes
  - after: 4m  # a declined resize doesn't start the clock again
    new: {cpuLimit: 3}
    expect: Accepted
- name: a second too soon
  old: {memoryLimit: 1Gi}
  sinceLastResize: 4m59s
  new: {memoryLimit: 512Mi}
  expect: Declined
