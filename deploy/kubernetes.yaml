# Two replicas of the inline job. See docs/guides/service.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: dedup-events
data:
  job.toml: |
    bootstrap-servers = "kafka:9092"
    topic = "events"
    key = "event_id"
    time = "created_at"
    allowed-lateness = "10m"
    output-topic = "events-unique"
    late-topic = "events-late"
    invalid-topic = "events-invalid"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dedup-events
spec:
  replicas: 2
  # An old pod goes only once a new one holds the keys.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: dedup-events}
  template:
    metadata:
      labels: {app: dedup-events}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # a service named dedup-* would add DEDUP_ variables
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: dedup-events}
      containers:
        - name: job
          image: dedup-transforms  # push it to your registry, and name it here
          args:
            - kafka
            - --config=/etc/dedup/job.toml
            - --http=0.0.0.0:9464
            - --log-format=json
            - --create-topics
          ports:
            - {name: http, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/dedup, readOnly: true}
      volumes:
        - name: config
          configMap: {name: dedup-events}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dedup-events
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: dedup-events}
