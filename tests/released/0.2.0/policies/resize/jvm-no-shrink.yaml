# A JVM sizes its heap once, at start. Under a lower limit it grows into the OOM killer later on, however
# little it uses now.
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: jvm-no-shrink}
spec:
  match:
    images: ["*jdk*", "*jre*", "*temurin*", "*corretto*"]  # add the images that you build on these
  validations:
  - expression: new.memoryLimit >= old.memoryLimit
    message: a running JVM can't give memory back; roll the pod out with the lower limit instead
