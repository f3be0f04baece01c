- name: growing needs no usage
  old: {cpuLimit: 1, memoryLimit: 1Gi}
  new: {cpuLimit: 2, memoryLimit: 2Gi}
  expect: Accepted
- name: exactly a fifth of headroom is enough
  old: {memoryLimit: 1Gi}
  new: {memoryLimit: 600Mi}
  usage: {memory: 500Mi}
  expect: Accepted
- name: less is not
  old: {memoryLimit: 1Gi}
  new: {memoryLimit: 599Mi}
  usage: {memory: 500Mi}
  expect: Declined
  message: it uses 500Mi, so its limit must be at least 600Mi
- name: a first limit is a shrink too
  old: {memoryLimit: unlimited}
  new: {memoryLimit: 512Mi}
  usage: {memory: 500Mi}
  expect: Declined
- name: a CPU limit below usage
  old: {cpuLimit: 2}
  new: {cpuLimit: 500m}
  usage: {cpu: 750m}
  expect: Declined
  message: it uses 750m of CPU
- name: a shrink waits while usage is unknown
  old: {memoryLimit: 1Gi}
  new: {memoryLimit: 600Mi}
  expect: Failed
