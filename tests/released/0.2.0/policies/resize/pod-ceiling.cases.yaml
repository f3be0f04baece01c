- name: up to the ceiling
  scope: Pod
  old: {cpuRequest: 4, memoryLimit: 8Gi}
  new: {cpuRequest: 16, memoryLimit: 32Gi}
  expect: Accepted
- name: past it
  scope: Pod
  old: {cpuRequest: 4, memoryLimit: 8Gi}
  new: {cpuRequest: 17}
  expect: Declined
  message: at most 16 cores
- name: the old size isn't needed below the ceiling
  scope: Pod
  new: {cpuRequest: 4, memoryLimit: 8Gi}
  expect: Accepted
- name: but it is above
  scope: Pod
  new: {cpuRequest: 4, memoryLimit: 64Gi}
  expect: Failed
  message: old.memoryLimit is unknown
- name: containers are not its business
  old: {memoryLimit: 8Gi}
  new: {memoryLimit: 64Gi}
  expect: Accepted
