- name: prod may go up to its ceiling
  pod: {namespace: prod}
  old: {cpuLimit: 1, memoryLimit: 1Gi}
  new: {cpuLimit: 8, memoryLimit: 16Gi}
  expect: Accepted
- name: and no further
  pod: {namespace: prod}
  old: {memoryLimit: 1Gi}
  new: {memoryLimit: 17Gi}
  expect: Declined
  policy: ceiling-prod
- name: a team's ceiling is lower
  pod: {namespace: team-search}
  old: {cpuLimit: 1}
  new: {cpuLimit: 2001m}
  expect: Declined
  policy: ceiling-teams
  message: in team-search, CPU ends at 2 cores
- name: what is over the ceiling may shrink
  pod: {namespace: team-search}
  old: {memoryLimit: 8Gi}
  new: {memoryLimit: 6Gi}
  expect: Accepted
- name: having no memory limit doesn't block a CPU resize
  pod: {namespace: team-search}
  old: {cpuLimit: 1}
  new: {cpuLimit: 2}
  expect: Accepted
- name: other namespaces have no ceiling
  pod: {namespace: kube-system}
  old: {memoryLimit: 1Gi}
  new: {memoryLimit: 64Gi}
  expect: Accepted
