apiVersion: v1
kind: Namespace
metadata:
  name: capneg
  labels:
    pod-security.kubernetes.io/enforce: restricted
