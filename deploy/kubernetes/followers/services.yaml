# Gives each pod a name, such as embedserve-follower-0.embedserve-follower, for the Python client.
apiVersion: v1
kind: Service
metadata:
  name: embedserve-follower
spec:
  clusterIP: None
  publishNotReadyAddresses: true # that client judges health itself
  selector: { app: embedserve-follower }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
    - { name: metrics, port: 9464, targetPort: metrics }
---
# One address for the followers that are ready, for clients that call only a gateway.
apiVersion: v1
kind: Service
metadata:
  name: embedserve-read
spec:
  selector: { app: embedserve-follower }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
