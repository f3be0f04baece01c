- name: a JVM can't shrink
  container: {image: "eclipse-temurin:21"}
  old: {memoryLimit: 2Gi}
  new: {memoryLimit: 1Gi}
  expect: Declined
  message: can't give memory back
- name: it can grow, and give up CPU
  container: {image: "eclipse-temurin:21"}
  old: {cpuLimit: 2, memoryLimit: 2Gi}
  new: {cpuLimit: 1, memoryLimit: 4Gi}
  expect: Accepted
- name: its sidecar can shrink
  container: {name: proxy, image: "envoyproxy/envoy:v1.31"}
  old: {memoryLimit: 256Mi}
  new: {memoryLimit: 128Mi}
  expect: Accepted
