- name: a Guaranteed pod
  pod: {qosClass: Guaranteed}
  old: {cpuRequest: 1, cpuLimit: 1, memoryLimit: 1Gi}
  new: {cpuRequest: 2, cpuLimit: 2}
  expect: Accepted
- name: a Burstable pod
  pod: {qosClass: Burstable}
  old: {cpuRequest: 500m, cpuLimit: 1}
  new: {cpuLimit: 2}
  expect: Declined
  message: this one is Burstable
- name: without the API server the class is unknown
  old: {cpuLimit: 1}
  new: {cpuLimit: 2}
  expect: Failed
