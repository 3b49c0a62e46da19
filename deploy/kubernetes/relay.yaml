# There is no Service: nothing calls the relay. docs/deploying.md makes its two Secrets.
apiVersion: v1
kind: ConfigMap
metadata:
  name: relay
data:
  relay.toml: |
    workers = 2
    shutdown_timeout = 45

    [health]
    port = 8080

    [routes.billing]
    topics = ["order.*"]
    to = "https://billing.example/hooks"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: relay
spec:
  replicas: 2 # delete this line if you apply keda.yaml
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: relay}
  template:
    metadata:
      labels: {app.kubernetes.io/name: relay}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service whose name starts with "relay" would add RELAY_ variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: relay}
      initContainers:
        - name: migrate # the only container that sees the owner's password
          image: registry.example/outbox-relay:0.2.0
          command: [relay, migrate, --config, /etc/relay/relay.toml]
          envFrom:
            - secretRef: {name: relay}
            - secretRef: {name: relay-owner} # the later DATABASE_URL wins
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/relay, readOnly: true}
      containers:
        - name: relay
          image: registry.example/outbox-relay:0.2.0
          command: [relay, run, --config, /etc/relay/relay.toml]
          envFrom:
            - secretRef: {name: relay}
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /health/live, port: health}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe: # passes during a database outage, which a restart would not mend
            httpGet: {path: /health/live, port: health}
            timeoutSeconds: 6
          readinessProbe: # holds a rollout until the new pod is relaying
            httpGet: {path: /health/ready, port: health}
            timeoutSeconds: 6
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/relay, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: settings
          configMap: {name: relay}
        - name: tmp
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: relay
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: relay}
