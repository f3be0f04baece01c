# Calm a resizer that flaps. One patch is one resize of the pod, however many containers it changes.
# The kubelet retries, so a patch that comes too soon goes through by itself when the time is up. That holds
# for growth too, which a pod may need sooner: autoscaler.yaml delays only shrinking.
# The Vertical Pod Autoscaler waits only in its mode InPlace. In InPlaceOrRecreate it evicts the pod instead.
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: five-minutes}
spec:
  validations:
  - expression: sinceLastResize >= duration("5m")
    message: a pod may be resized once in five minutes
