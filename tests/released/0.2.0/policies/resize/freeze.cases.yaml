- name: a frozen pod
  pod: {labels: {example.com/resize: frozen}}
  old: {cpuLimit: 1}
  new: {cpuLimit: 2}
  expect: Declined
  message: the pod is frozen
- name: an update that changes nothing passes even so
  pod: {labels: {example.com/resize: frozen}}
  old: {cpuLimit: 1}
  new: {cpuLimit: 1000m}
  expect: Accepted
- name: any other pod
  pod: {labels: {app: web}}
  old: {cpuLimit: 1}
  new: {cpuLimit: 2}
  expect: Accepted
