# Two of Corral's own workers, on CPUs. For another engine, change the image, the command, the port and the probe.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: corral-worker
  namespace: corral
spec:
  replicas: 2
  selector:
    matchLabels: {app: corral-worker}
  template:
    metadata:
      labels: {app: corral-worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # the Service would set CORRAL_PORT to a URL
      terminationGracePeriodSeconds: 300  # the longest that a drain may take
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: corral-worker-cpu
          imagePullPolicy: IfNotPresent
          command: [corral, worker]
          args: [--model=HuggingFaceTB/SmolLM2-135M-Instruct, --port=50051, --threads=2, --cache-mb=512]
          env:
            - name: CORRAL_SERVER
              value: http://corral:30000
            - name: CORRAL_VIEWER_KEY
              valueFrom:
                secretKeyRef: {name: corral-viewer, key: key}
            - name: POD_UID
              valueFrom:
                fieldRef: {fieldPath: metadata.uid}
          ports:
            - {name: grpc, containerPort: 50051}
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 2
          lifecycle:
            preStop:
              exec:
                command: [python3, /hooks/await_drain.py]
          resources:
            requests: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: hooks, mountPath: /hooks}
      volumes:
        - name: hooks
          configMap: {name: corral-hooks}
