apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: sandctl-state}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: sandctl}
spec:
  # Its locks are files on its volume, so two must never overlap.
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {app: sandctl}}
  template:
    metadata: {labels: {app: sandctl}}
    spec:
      serviceAccountName: sandctl
      # Or a Service named sandctl would set variables that start with SANDCTL_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          image: registry.example.org/sandctl/controller:1
          env:
            - {name: SANDCTL_CONFIG, value: /policy/sandctl.yaml}
            - {name: CHAT_KEY, valueFrom: {secretKeyRef: {name: sandctl, key: chat-key}}}
          ports: [{name: api, containerPort: 8700}, {name: metrics, containerPort: 9464}]
          readinessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 5}
          resources:
            requests: {cpu: 50m, memory: 256Mi}
            limits: {memory: 768Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # The whole folder, since a file mounted by subPath never changes.
            - {name: policy, mountPath: /policy, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: policy, configMap: {name: sandctl}}
        - {name: state, persistentVolumeClaim: {claimName: sandctl-state}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: sandctl}
spec:
  selector: {app: sandctl}
  ports: [{name: api, port: 80, targetPort: api}]
