# One gateway that holds the key. Build the image from the Dockerfile, put its name below, and then:
#   kubectl create secret generic paceline --from-file=api-key --from-file=admin-token
#   kubectl create secret tls paceline-tls --cert=cert.pem --key=key.pem
#   kubectl apply -f paceline.yaml
# About a minute after a change to the settings or the secrets, the pod sees it. Then reload:
#   kubectl exec paceline-0 -- sh -c 'kill -HUP 1'
# For more than one replica, also set PACELINE_REDIS.
apiVersion: v1
kind: ConfigMap
metadata:
  name: paceline
data:
  paceline.toml: |
    api_key_file = "/secrets/api-key"
    tls_cert = "/tls/tls.crt"
    tls_key = "/tls/tls.key"
    shutdown_seconds = 590

    [tenants.search]
    token_sha256 = []  # `paceline token` prints one
    daily_budget_usd = 50
---
apiVersion: v1
kind: Service
metadata:
  name: paceline
spec:
  selector: { app: paceline }
  ports:
    - { name: api, port: 8429 }
    - { name: admin, port: 8430 }
---
# The state holds the journal and what tenants have spent, so it must outlive the pod.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: paceline
spec:
  serviceName: paceline
  replicas: 1
  selector:
    matchLabels: { app: paceline }
  template:
    metadata:
      labels: { app: paceline }
    spec:
      automountServiceAccountToken: false
      # Kubernetes would otherwise set variables that begin with PACELINE_.
      enableServiceLinks: false
      # A little longer than shutdown_seconds, so that long replies finish.
      terminationGracePeriodSeconds: 600
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: paceline
          image: paceline:0.2.0
          args: [serve, --config, /config/paceline.toml, --log-format, json]
          env:
            - name: PACELINE_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: { name: paceline, key: admin-token }
          ports:
            - { name: api, containerPort: 8429 }
            - { name: admin, containerPort: 8430 }
          readinessProbe:
            httpGet: { path: /healthz, port: admin, scheme: HTTPS }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: admin, scheme: HTTPS }
            periodSeconds: 20
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 2Gi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /state }
            - { name: config, mountPath: /config, readOnly: true }
            - { name: secrets, mountPath: /secrets, readOnly: true }
            - { name: tls, mountPath: /tls, readOnly: true }
      volumes:
        - name: config
          configMap: { name: paceline }
        - name: secrets
          secret: { secretName: paceline }
        - name: tls
          secret: { secretName: paceline-tls }
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 2Gi }
