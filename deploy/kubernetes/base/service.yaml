apiVersion: v1
kind: Service
metadata:
  name: embedserve
spec:
  selector: { ray.io/cluster: embedserve, ray.io/node-type: head }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
    - { name: metrics, port: 9464, targetPort: metrics }
