# Apply this beside the primary's overlay, cpu or 950pr.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: embedserve
resources:
  - followers.yaml
  - network-policy.yaml
  - services.yaml
images:
  - { name: embedserve, newName: registry.example/embedserve, newTag: cpu }
