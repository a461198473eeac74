apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: embedserve-follower
spec:
  podSelector:
    matchLabels: { app: embedserve-follower }
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: { embedserve-client: "true" }
      ports: &api
        - { port: 50051 }
        - { port: 9500, endPort: 9563 } # up to 64 shards
        - { port: 9600, endPort: 9663 } # and their stream ports
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports:
        - { port: 9464 }
  egress:
    - to:
        - podSelector:
            matchLabels: { ray.io/cluster: embedserve }
      ports: *api
    - ports:
        - { port: 53, protocol: UDP }
        - { port: 53, protocol: TCP }
