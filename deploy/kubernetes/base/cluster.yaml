# The gateway runs on Ray's head, and one shard on each worker.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: embedserve
  annotations:
    ray.io/overwrite-container-cmd: "true" # run `args` as they are, under the image's entry point
spec:
  rayVersion: 2.61.0
  authOptions: { mode: token } # KubeRay makes the secret, and sets RAY_AUTH_TOKEN
  upgradeStrategy: { type: Recreate }

  headGroupSpec:
    rayStartParams: {}
    template:
      spec:
        containers:
          - name: gateway
            image: embedserve
            args: [ray-node, head]
            env:
              # Another number repartitions the data. It needs at least as many `replicas`.
              - { name: EMBEDSERVE_SHARDS, value: "4" }
              # Nodes come and go here, and none should take acknowledged pushes with it.
              - { name: EMBEDSERVE_FSYNC, value: always }
            ports:
              - { name: grpc, containerPort: 50051 }
              - { name: metrics, containerPort: 9464 }
            # The port opens once the workers have joined and any repartitioning is done.
            startupProbe:
              httpGet: { path: /live, port: metrics }
              periodSeconds: 5
              failureThreshold: 720
            livenessProbe:
              httpGet: { path: /live, port: metrics }
              timeoutSeconds: 5
              failureThreshold: 6
            readinessProbe:
              httpGet: { path: /ready, port: metrics }
              periodSeconds: 5
              timeoutSeconds: 5
            resources:
              requests: { cpu: "2", memory: 6Gi }
              limits: { memory: 6Gi }
            securityContext: &confined
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: { drop: [ALL] }
            volumeMounts: &mounts
              - { name: data, mountPath: /var/lib/embedserve }
              - { name: secrets, mountPath: /etc/embedserve/secrets, readOnly: true }
              - { name: tmp, mountPath: /tmp }
        volumes:
          - { name: data, persistentVolumeClaim: { claimName: embedserve } }
          - { name: tmp, emptyDir: {} }
          - { name: secrets, secret: { secretName: embedserve-access, defaultMode: 0440 } }
        securityContext: &non-root
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: { type: RuntimeDefault }
        automountServiceAccountToken: false
        shareProcessNamespace: true # the pod's own process 1 then collects Ray's orphans
        terminationGracePeriodSeconds: 90 # 10 s to drain and up to 60 s to flush

  workerGroupSpecs:
    - groupName: shards
      replicas: 4
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: shard
              image: embedserve
              args: [ray-node, worker, $(RAY_ADDRESS)] # KubeRay sets that variable
              env:
                # CPU kernels are compiled for one node's processor, so they are not shared.
                - { name: XDG_CACHE_HOME, value: /tmp/cache }
              ports:
                - { name: raylet, containerPort: 6380 }
              # KubeRay's own probes ask Ray's dashboard agent, which the image leaves out.
              livenessProbe:
                tcpSocket: { port: raylet }
                initialDelaySeconds: 30
                failureThreshold: 6
              readinessProbe:
                tcpSocket: { port: raylet }
              resources:
                requests: { cpu: "2", memory: 16Gi }
                limits: { memory: 16Gi }
              securityContext: *confined
              volumeMounts: *mounts
          volumes:
            - { name: data, persistentVolumeClaim: { claimName: embedserve } }
            - { name: tmp, emptyDir: {} }
            - name: secrets
              secret:
                secretName: embedserve-access
                defaultMode: 0440
                items: # shards get the tokens' digests from the gateway
                  - { key: tls.crt, path: tls.crt }
                  - { key: tls.key, path: tls.key }
          topologySpreadConstraints:
            - maxSkew: 1
              topologyKey: kubernetes.io/hostname
              whenUnsatisfiable: ScheduleAnyway
              labelSelector:
                matchLabels: { ray.io/cluster: embedserve, ray.io/node-type: worker }
          securityContext: *non-root
          automountServiceAccountToken: false
          shareProcessNamespace: true
          terminationGracePeriodSeconds: 90
