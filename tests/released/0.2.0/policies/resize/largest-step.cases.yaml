- name: doubling, and one more core
  old: {cpuRequest: 1200m, memoryLimit: 1Gi}
  new: {cpuRequest: 2200m, memoryLimit: 2Gi}
  expect: Accepted
- name: Gi for Mi
  old: {memoryLimit: 256Mi}
  new: {memoryLimit: 512Gi}
  expect: WouldDecline
  message: at most double
- name: down to a quarter
  old: {memoryLimit: 1Gi}
  new: {memoryLimit: 256Mi}
  expect: WouldDecline
  message: at most halve
- name: a first limit
  old: {cpuRequest: 1}
  new: {memoryLimit: 256Mi}
  expect: Accepted
- name: a millicore too many
  old: {cpuRequest: 1200m}
  new: {cpuRequest: 2201m}
  expect: WouldDecline
