# Two agents that join with their service accounts' tokens, and hold no secret of capneg's.
# Trust the cluster for each, as docs/production.md shows, and name your image below. Then:
#   kubectl apply -k ops/kubernetes/example
#   kubectl -n team-a create configmap capneg-ca --from-file ~/capneg/tls/ca.crt
#   kubectl -n team-a logs --follow job/planner
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: team-a

resources: [namespace.yaml, coder.yaml, planner.yaml]

images:
  - {name: capneg, newName: capneg, newTag: local}

configMapGenerator:
  - name: documents
    literals:
      - "descriptor.yaml={agent: coder, tools: [read_file], scope: {read: [/project/**]}}"
      - "request.yaml={agent: planner, require: {tools: [read_file], scope: {read: [/project/**]}}}"
