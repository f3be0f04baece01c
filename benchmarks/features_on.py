"""The policies under which the whole daemon is measured."""

POLICIES = """
apiVersion: criproxy/v1
kind: PullPolicy
metadata: {name: default}
spec: {progress: {podCondition: true}}
---
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: headroom}
spec:
  validations:
  - expression: new.memoryLimit >= old.memoryLimit || new.memoryLimit >= usage.memory * 1.2
    message: too close to what the container uses now
"""
