- name: memory and CPU grow together
  old: {cpuLimit: 1, memoryLimit: 8Gi}
  new: {cpuLimit: 2, memoryLimit: 16Gi}
  expect: Accepted
- name: memory grows alone
  old: {cpuLimit: 1, memoryLimit: 8Gi}
  new: {memoryLimit: 9Gi}
  expect: Declined
  message: at most 8Gi
- name: CPU shrinks alone
  old: {cpuLimit: 2, memoryLimit: 16Gi}
  new: {cpuLimit: 1500m}
  expect: Declined
- name: without limits, the requests count
  old: {cpuRequest: 500m, memoryRequest: 2Gi}
  resizes:
  - new: {cpuRequest: 250m}
    expect: Accepted
  - new: {cpuRequest: 300m, memoryRequest: 4Gi}
    expect: Declined
