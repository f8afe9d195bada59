# One process, with SQLite on a volume. See docs/kubernetes.md.
apiVersion: v1
kind: Service
metadata:
  name: corral
  namespace: corral
spec:
  selector: {app: corral}
  ports:
    - {name: http, port: 30000}
---
# A StatefulSet, since by its data folder a new router knows that a killed one is dead. Drains would wait for that one.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: corral
  namespace: corral
spec:
  serviceName: corral
  replicas: 1
  selector:
    matchLabels: {app: corral}
  template:
    metadata:
      labels: {app: corral}
    spec:
      serviceAccountName: corral
      enableServiceLinks: false  # the Service would set CORRAL_PORT to a URL
      terminationGracePeriodSeconds: 190
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: corral
          image: corral-control-plane
          imagePullPolicy: IfNotPresent
          command: [corral, serve]
          args:
            - --service-discovery
            - --service-discovery-namespace=corral
            - --service-discovery-port=50051
            - --selector=app=corral-worker
          env:
            - name: CORRAL_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: corral-admin, key: key}
          ports:
            - {name: http, containerPort: 30000}
          # Not /readiness: the API is needed most when no model can be served.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: "1", memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
