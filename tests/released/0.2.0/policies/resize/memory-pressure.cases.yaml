- name: growth waits until the pressure is gone
  old: {memoryLimit: 1Gi}
  resizes:
  - new: {memoryLimit: 2Gi}
    node: {pressure: {memory: 35}}
    expect: Declined
    message: under memory pressure
  - after: 30s
    new: {memoryLimit: 2Gi}
    node: {pressure: {memory: 0.5}}
    expect: Accepted
- name: more CPU is growth too
  node: {pressure: {memory: 10}}
  old: {cpuLimit: 1}
  new: {cpuLimit: 2}
  expect: Declined
- name: shrinking passes under pressure
  node: {pressure: {memory: 35}}
  old: {cpuLimit: 2, memoryLimit: 2Gi}
  new: {cpuLimit: 1, memoryLimit: 1Gi}
  expect: Accepted
- name: a kernel that reports no pressure
  old: {memoryLimit: 1Gi}
  new: {memoryLimit: 2Gi}
  expect: Failed
