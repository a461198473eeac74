apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - { name: embedserve, newName: registry.example/embedserve, newTag: npu }
patches:
  - target: { kind: RayCluster }
    path: one-npu-a-worker.yaml
