apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - { name: embedserve, newName: registry.example/embedserve, newTag: cpu }
patches:
  - target: { kind: RayCluster }
    # A shard whose pod goes moves in with another, so two must fit in a worker's memory.
    patch: |-
      - op: add
        path: /spec/headGroupSpec/template/spec/containers/0/env/-
        value: { name: EMBEDSERVE_MAX_SHARD_MEMORY_BYTES, value: 6GiB }
