# Each pod is a whole follower, with a private Ray and a volume of its own.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: embedserve-follower
spec:
  serviceName: embedserve-follower
  replicas: 2
  podManagementPolicy: Parallel
  # A change replaces one pod at a time, and waits until that one has caught up.
  updateStrategy: { type: RollingUpdate }
  minReadySeconds: 10
  selector:
    matchLabels: { app: embedserve-follower }
  template:
    metadata:
      labels:
        app: embedserve-follower
        embedserve-client: "true" # which lets it through the primary's network policy
    spec:
      containers:
        - name: follower
          image: embedserve
          env:
            - { name: EMBEDSERVE_FOLLOW, value: "embedserve.embedserve.svc:50051" }
            - { name: EMBEDSERVE_FOLLOW_TLS_CA, value: /etc/embedserve/secrets/tls.crt }
            - { name: EMBEDSERVE_SHARDS, value: "2" } # whatever the primary's number
            # CPU kernels are compiled for one node's processor, so they are not kept.
            - { name: XDG_CACHE_HOME, value: /tmp/cache }
          envFrom:
            - secretRef: { name: embedserve-follower } # EMBEDSERVE_FOLLOW_TOKEN
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9464 }
          # The port opens once any repartitioning is done.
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
            periodSeconds: 2
            timeoutSeconds: 5
          # It holds all tables that it follows, and during a publish both versions of them.
          resources:
            requests: { cpu: "4", memory: 32Gi }
            limits: { memory: 32Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/embedserve }
            - { name: secrets, mountPath: /etc/embedserve/secrets, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            - { name: shared-memory, mountPath: /dev/shm } # Ray's object store
      volumes:
        - { name: tmp, emptyDir: {} }
        - { name: shared-memory, emptyDir: { medium: Memory, sizeLimit: 512Mi } }
        - { name: secrets, secret: { secretName: embedserve-access, defaultMode: 0440 } }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: embedserve-follower }
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      automountServiceAccountToken: false
      enableServiceLinks: false # or services would set variables that begin with EMBEDSERVE_
      shareProcessNamespace: true # the pod's own process 1 then collects Ray's orphans
      terminationGracePeriodSeconds: 90 # 10 s to drain and up to 60 s to flush
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 200Gi }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: embedserve-follower
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: embedserve-follower }
