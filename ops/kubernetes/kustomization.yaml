# capneg on Kubernetes 1.30 or later. secrets.sh makes what the pods mount.
# docs/production.md has the steps. These manifests have not been run on a cluster.
# Pods may restart at first, until NATS is up and the controller has stored the policy.
#
# A namespace reaches nothing here until it has one of these labels, set to "true":
#   capneg/agents     NATS, and the join route at https://join.capneg.svc:8443
#   capneg/metrics    the workers' port 9464; workers may also send OTLP to its port 4318
#   capneg/dashboard  the dashboard, as for an ingress; set its --public-url in dashboard.yaml
# The archiver cannot see NATS's volume, so alert on that yourself. An archive in a bucket needs a
# network policy of your own.
#
# Open the dashboard at https://localhost:8080, with ~/capneg/secrets/dashboard/token:
#   kubectl -n capneg port-forward service/dashboard 8080
#
# Back up the archive after `store backup`. Restore it with `exec -i` and `tar -x` before
# `store restore`, and restart the archiver afterwards.
#   kubectl -n capneg exec archiver-0 -- tar -c -C /var/lib/capneg/archive . > archive.tar
#
# After a rotation, run secrets.sh and apply ~/capneg again. Then `kubectl rollout restart` the
# controller, the dashboard and any other pod whose Secret changed. Workers take the key of
# `rotate broker` with no restart.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The certificates and the addresses in secrets.sh have this name in them.
namespace: capneg

resources:
  - namespace.yaml
  - network.yaml
  - nats.yaml
  - redis.yaml
  - controller.yaml
  - worker.yaml
  - archiver.yaml
  - dashboard.yaml

# Name the image that you built from ops/Dockerfile and pushed.
images:
  - {name: capneg, newName: capneg, newTag: local}

configMapGenerator:
  - {name: nats, files: [nats.conf]}
  - {name: policy, files: [policy.yaml]}

patches:
  - path: restricted.yaml
    target: {kind: Deployment|StatefulSet}
