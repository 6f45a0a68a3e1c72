# The gateway in front of the pods labelled `app: vllm`. Set the image, then:
#
#   kubectl create secret generic dio --from-literal=client-key="$(openssl rand -hex 24)"
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: vllm-pods
spec:
  # Headless: the name has an address for each ready pod, and each address is a backend.
  clusterIP: None
  selector:
    app: vllm
  ports:
    - name: http
      port: 8000
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: dio
data:
  dio.yaml: |
    backends:
      - id: vllm
        url: http://vllm-pods:8000
    server:
      # Where Pods have only IPv6: "::", and "[::]:9090" for the metrics.
      host: 0.0.0.0
      port: 8085
      metrics_listen: 0.0.0.0:9090
      watch: true
      passthrough: known
      # Nodes go on sending to a pod for some seconds after its TERM.
      shutdown_delay: 10s
      shutdown_grace: 15m
    security:
      client_keys: [env:CLIENT_KEY]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dio
spec:
  # Several need a store between them, as in the Helm chart.
  replicas: 1
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app: dio
  template:
    metadata:
      labels:
        app: dio
    spec:
      # Longer than shutdown_delay and shutdown_grace together.
      terminationGracePeriodSeconds: 930
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: dio
          image: dio:0.7.0
          args: [serve, --config, /etc/dio/dio.yaml]
          env:
            - name: CLIENT_KEY
              valueFrom:
                secretKeyRef:
                  name: dio
                  key: client-key
          ports:
            - name: http
              containerPort: 8085
            - name: metrics
              containerPort: 9090
          # Not /health: it fails with the backends, which restarting the gateway cannot mend.
          livenessProbe:
            httpGet:
              path: /livez
              port: http
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 2
          resources:
            requests:
              cpu: 500m
              memory: 256Mi
            limits:
              # Above buffered_bytes_cap, which is 1 GiB.
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: config
              mountPath: /etc/dio
            - name: state
              mountPath: /var/lib/dio
            # For the control socket.
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: config
          configMap:
            name: dio
        # To name clients, use the chart, whose store keeps their usage when a Pod is replaced.
        - name: state
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: dio
spec:
  selector:
    app: dio
  ports:
    - name: http
      port: 8085
      targetPort: http
