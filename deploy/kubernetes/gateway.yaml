apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  selector:
    matchLabels: {app: gateway}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  template:
    metadata:
      labels: {app: gateway}
    spec:
      # The drain delay, the grace period, and time to flush.
      terminationGracePeriodSeconds: 140
      # Or a Service named gateway would set GATEWAY_PORT to its own address.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: gateway}
      containers:
        - name: gateway
          image: latency-gateway
          ports:
            - {name: http, containerPort: 8000}
          env:
            - {name: GATEWAY_POLICY, value: /etc/gateway/policy.yaml}
            - {name: GATEWAY_DRAIN_DELAY, value: 10s}
            - {name: GATEWAY_GRACE_PERIOD, value: 120s}
          envFrom:
            - secretRef: {name: gateway-secrets}
          resources: # No limit on CPU: throttling would show as pauses in every stream.
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 1Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: policy, mountPath: /etc/gateway, readOnly: true} # subPath would get no edits
            - {name: data, mountPath: /var/lib/gateway}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: policy, configMap: {name: gateway-policy}}
        - {name: data, emptyDir: {sizeLimit: 1Gi}}
        - {name: tmp, emptyDir: {sizeLimit: 1Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app: gateway}
  ports:
    - {name: http, port: 80, targetPort: http}
