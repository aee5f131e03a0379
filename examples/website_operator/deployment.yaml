apiVersion: apps/v1
kind: Deployment
metadata:
  name: website-operator
  namespace: website-operator
spec:
  replicas: 2
  selector:
    matchLabels: {app: website-operator}
  template:
    metadata:
      labels: {app: website-operator}
    spec:
      serviceAccountName: website-operator
      # run() gives running work 30 s, and then still has to stop.
      terminationGracePeriodSeconds: 45
      containers:
        - name: operator
          image: website-operator:dev # build it from the Dockerfile
          args: ["--host=", "--port=8080"]
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
