# capneg on Kubernetes 1.30 or later. secrets.sh makes what the pods mount.
# docs/deployment.md has the steps. These manifests have not been run on a cluster.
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
