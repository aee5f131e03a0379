# A full object of each common kind, with values in the form in which the server stores them.
# `body` is given to ensure. `others` is a strategic merge patch that another writer then adds.
- body:
    apiVersion: apps/v1
    kind: Deployment
    metadata:
      labels: {app: shop, tier: web}
      annotations: {example.com/team: checkout}
    spec:
      replicas: 3
      minReadySeconds: 5
      revisionHistoryLimit: 4
      strategy: {type: Recreate}
      selector: &selector {matchLabels: {app: shop}}
      template:
        metadata: &pod-metadata
          labels: {app: shop, tier: web}
          annotations: {example.com/checksum: abc}
        spec:
          serviceAccountName: shop
          terminationGracePeriodSeconds: 20
          dnsPolicy: ClusterFirst
          nodeSelector: {kubernetes.io/os: linux}
          imagePullSecrets: [{name: registry}]
          hostAliases: [{ip: 10.1.2.3, hostnames: [legacy]}]
          securityContext: {runAsNonRoot: true, fsGroup: 2000, seccompProfile: {type: RuntimeDefault}}
          tolerations: [{key: dedicated, operator: Equal, value: web, effect: NoSchedule}]
          affinity:
            podAntiAffinity:
              preferredDuringSchedulingIgnoredDuringExecution:
                - {weight: 10, podAffinityTerm: {topologyKey: zone, labelSelector: *selector}}
          topologySpreadConstraints:
            - {maxSkew: 1, topologyKey: zone, whenUnsatisfiable: DoNotSchedule, labelSelector: *selector}
          initContainers:
            - {name: migrate, image: "shop:1", command: [migrate, --all]}
          containers:
            - name: web
              image: "shop:1"
              imagePullPolicy: IfNotPresent
              args: [--listen, ":8080"]
              ports:
                - {name: http, containerPort: 8080}
                - {name: gossip, containerPort: 7946, hostPort: 7946, protocol: UDP}
              envFrom: [{configMapRef: {name: settings}}]
              env:
                - {name: MODE, value: live}
                - {name: PASSWORD, valueFrom: {secretKeyRef: {name: database, key: password}}}
                - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
              resources:
                requests: {cpu: 100m}
                limits: {cpu: 500m, memory: 256Mi}
              readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 5}
              livenessProbe: {tcpSocket: {port: 8080}, failureThreshold: 4}
              startupProbe: {exec: {command: [check]}}
              lifecycle: {preStop: {exec: {command: [drain]}}}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts:
                - {name: settings, mountPath: /etc/shop, readOnly: true}
                - {name: cache, mountPath: /cache, subPath: web}
          volumes:
            - {name: settings, configMap: {name: settings}}
            - {name: tls, secret: {secretName: tls}}
            - {name: cache, emptyDir: {sizeLimit: 1Gi}}
  others: &sidecar
    spec:
      template:
        metadata: {annotations: {kubectl.kubernetes.io/restartedAt: today}}
        spec:
          containers:
            - {name: web, workingDir: /theirs, env: [{name: THEIRS, value: "1"}]}
            - name: proxy
              image: "proxy:1"
              ports: [{name: admin, containerPort: 15000}]
              volumeMounts: [{name: sockets, mountPath: /sockets}]
          volumes: [{name: sockets, emptyDir: {}}]
- body:
    apiVersion: apps/v1
    kind: StatefulSet
    spec:
      replicas: 2
      serviceName: shop
      podManagementPolicy: Parallel
      updateStrategy: {type: OnDelete}
      persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: Retain}
      selector: *selector
      template:
        metadata: *pod-metadata
        spec:
          containers:
            - &container
              name: web
              image: "shop:1"
              ports: [{name: sql, containerPort: 5432, protocol: TCP}]
              env: [{name: PASSWORD, valueFrom: {secretKeyRef: {name: database, key: password}}}]
              readinessProbe: {exec: {command: [ready]}}
      volumeClaimTemplates:
        - metadata: {name: data}
          spec: &claim {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
  others: *sidecar
- body:
    apiVersion: apps/v1
    kind: DaemonSet
    spec:
      updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 2}}
      selector: *selector
      template:
        metadata: *pod-metadata
        spec:
          hostNetwork: true
          priorityClassName: system-node-critical
          containers:
            - {<<: *container, volumeMounts: [{name: logs, mountPath: /logs}]}
          volumes: [{name: logs, hostPath: {path: /var/log, type: Directory}}]
  others: *sidecar
- body:
    apiVersion: batch/v1
    kind: Job
    spec: &job
      parallelism: 2
      backoffLimit: 3
      activeDeadlineSeconds: 600
      ttlSecondsAfterFinished: 60
      template: {spec: {restartPolicy: Never, containers: [*container]}}
- body:
    apiVersion: batch/v1
    kind: CronJob
    spec:
      schedule: 0 3 * * *
      concurrencyPolicy: Forbid
      suspend: false
      successfulJobsHistoryLimit: 2
      jobTemplate: {spec: *job}
  others: {spec: {startingDeadlineSeconds: 30, jobTemplate: *sidecar}}
- body:
    apiVersion: v1
    kind: Pod
    metadata: {labels: {app: shop}}
    spec: {containers: [*container]}
- body:
    apiVersion: v1
    kind: Service
    spec:
      type: ClusterIP
      sessionAffinity: None
      selector: {app: shop}
      ports:
        - {name: http, port: 80, targetPort: http}
        - {name: dns, port: 53, targetPort: 5353, protocol: UDP, appProtocol: dns}
  others: &metrics-port {spec: {ports: [{name: metrics, port: 9090}]}}
- body:
    apiVersion: v1
    kind: Service
    spec:
      type: LoadBalancer
      externalTrafficPolicy: Local
      loadBalancerSourceRanges: [10.0.0.0/8]
      sessionAffinity: ClientIP
      sessionAffinityConfig: {clientIP: {timeoutSeconds: 600}}
      selector: {app: shop}
      ports:
        - {name: https, port: 443, targetPort: 8443, nodePort: 30043}
        - {name: http, port: 80, protocol: TCP}
  others: *metrics-port
- body:
    apiVersion: v1
    kind: Service
    spec: {clusterIP: None, publishNotReadyAddresses: true, selector: {app: shop}, ports: [{port: 5432}]}
- body:
    apiVersion: v1
    kind: ConfigMap
    data: {app.conf: "workers = 4\n", mode: live}
    binaryData: {logo: AAEC}
  others: {data: {theirs: stays}}
- body:
    apiVersion: v1
    kind: Secret
    type: kubernetes.io/basic-auth
    data: {username: c2hvcA==, password: aHVudGVyMg==}
  others: {data: {theirs: c3RheXM=}}
- body:
    apiVersion: v1
    kind: ServiceAccount
    automountServiceAccountToken: false
    imagePullSecrets: [{name: registry}]
    secrets: [{name: token}]
  others: {secrets: [{name: theirs}]}
- body:
    apiVersion: v1
    kind: PersistentVolumeClaim
    metadata: {labels: {app: shop}}
    spec: {<<: *claim, storageClassName: fast}
  others: {spec: {volumeName: bound}}
- body:
    apiVersion: v1
    kind: ResourceQuota
    spec: {hard: {count/jobs.batch: "500", count/cronjobs.batch: "500"}}
  others: {spec: {hard: {count/widgets.example.com: "5"}}}
- body:
    apiVersion: v1
    kind: LimitRange
    spec: {limits: [{type: PersistentVolumeClaim, min: {storage: 1Mi}, max: {storage: 10Gi}}]}
- body:
    apiVersion: networking.k8s.io/v1
    kind: Ingress
    spec:
      ingressClassName: public
      defaultBackend: {service: {name: shop, port: {number: 80}}}
      tls: [{hosts: [shop.example.com], secretName: tls}]
      rules:
        - host: shop.example.com
          http: {paths: [{path: /cart, pathType: Prefix, backend: {service: {name: cart, port: {name: http}}}}]}
- body:
    apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    spec:
      podSelector: *selector
      policyTypes: [Ingress, Egress]
      ingress: [{from: [{podSelector: *selector}], ports: [{port: 8080, protocol: TCP}]}]
      egress: [{to: [{ipBlock: {cidr: 10.0.0.0/8}}]}]
- body:
    apiVersion: policy/v1
    kind: PodDisruptionBudget
    spec: {minAvailable: 2, selector: *selector}
  others: {spec: {unhealthyPodEvictionPolicy: AlwaysAllow}}
- body:
    apiVersion: autoscaling/v2
    kind: HorizontalPodAutoscaler
    spec:
      scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: shop}
      maxReplicas: 5
      metrics: [{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 70}}}]
      behavior: {scaleDown: {stabilizationWindowSeconds: 120}}
  others: {spec: {minReplicas: 2}}
- body:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    rules: &rules [{apiGroups: [apps], resources: [deployments], verbs: [get, list]}]
- body: {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, rules: *rules}
- body:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shop}
    subjects: [{kind: ServiceAccount, name: shop, namespace: shop}]
- body:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shop}
    subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: shoppers}]
- body:
    apiVersion: scheduling.k8s.io/v1
    kind: PriorityClass
    value: 1000
    description: For the shop
- body:
    apiVersion: storage.k8s.io/v1
    kind: StorageClass
    provisioner: example.com/disks
    allowVolumeExpansion: true
    mountOptions: [noatime]
    parameters: {type: ssd}
- body:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingWebhookConfiguration
    webhooks:
      - name: shop.example.com
        admissionReviewVersions: [v1]
        sideEffects: None
        failurePolicy: Ignore
        timeoutSeconds: 5
        clientConfig: {service: {name: shop, namespace: shop, path: /check}}
        rules: [{apiGroups: [unused.example.com], apiVersions: [v1], operations: [CREATE], resources: [carts]}]
  others: {webhooks: [{name: shop.example.com, clientConfig: {caBundle: AAEC}}]}
