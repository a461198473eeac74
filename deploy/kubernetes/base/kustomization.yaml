apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: embedserve
resources:
  - cluster.yaml
  - network-policy.yaml
  - service.yaml
  - storage.yaml
