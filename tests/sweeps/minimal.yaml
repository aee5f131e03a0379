# The least that the server takes of each built-in kind that it stores, by the kind's full name.
# The test adds apiVersion, kind and metadata.
.pod: &pod {containers: [{name: c, image: i}]}
.template: &template {metadata: {labels: {a: b}}, spec: *pod}
.workload: &workload {spec: {selector: {matchLabels: {a: b}}, template: *template}}
.job: &job {spec: {template: {spec: {<<: *pod, restartPolicy: Never}}}}
.binding: &binding {roleRef: {kind: ClusterRole, name: none}}
.webhooks: &webhooks
  webhooks:
    - {name: a.example.com, clientConfig: {url: "https://127.0.0.1:1"}, sideEffects: None, admissionReviewVersions: [v1]}

configmaps: {binaryData: {empty: "", bytes: /w==}}
endpoints: {}
events: {involvedObject: {}}
limitranges: {}
namespaces: {}
nodes: {}
persistentvolumeclaims: {spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1}}}}
persistentvolumes: {spec: {accessModes: [ReadWriteOnce], capacity: {storage: 1}, hostPath: {path: /none}}}
pods:
  spec:
    containers: [{name: c, image: i, readinessProbe: {grpc: {port: 1}}, livenessProbe: {exec: {command: [a]}}}]
    volumes: [{name: v, projected: {}}]
podtemplates: {template: *template}
replicationcontrollers: {spec: {template: *template}}
resourcequotas: {}
secrets: {data: {empty: "", bytes: /w==}}
serviceaccounts: {}
services: {spec: {clusterIP: None, ports: [{port: 80, targetPort: http}]}}
mutatingwebhookconfigurations.admissionregistration.k8s.io: *webhooks
validatingwebhookconfigurations.admissionregistration.k8s.io: *webhooks
validatingadmissionpolicies.admissionregistration.k8s.io:
  spec:
    matchConstraints: {resourceRules: [{apiGroups: [none.test], apiVersions: [v1], resources: [x], operations: [CREATE]}]}
    validations: [{expression: "true"}]
validatingadmissionpolicybindings.admissionregistration.k8s.io: {spec: {policyName: none, validationActions: [Warn]}}
customresourcedefinitions.apiextensions.k8s.io:
  metadata: {name: models.sweep.example.com}
  spec:
    group: sweep.example.com
    scope: Cluster
    names: {plural: models, kind: SweptModel}
    versions:
      - name: v1
        served: false
        storage: true
        schema:
          openAPIV3Schema:
            type: object
            properties:
              list: {type: array, items: {type: number, maximum: 1.5}, default: []}
              map: {type: object, additionalProperties: true}
              choice: {type: string, nullable: true, enum: [a, null], not: {enum: [b]}}
apiservices.apiregistration.k8s.io:
  metadata: {name: v1.local.sweep.example.com}
  spec: {group: local.sweep.example.com, version: v1, groupPriorityMinimum: 1, versionPriority: 1}
controllerrevisions.apps: {revision: 0, data: {a: null}}
daemonsets.apps: *workload
deployments.apps: *workload
replicasets.apps: *workload
statefulsets.apps: *workload
horizontalpodautoscalers.autoscaling: {spec: {maxReplicas: 1, scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: d}}}
cronjobs.batch: {spec: {schedule: "@daily", jobTemplate: *job}}
jobs.batch: *job
certificatesigningrequests.certificates.k8s.io: {spec: {signerName: example.com/none, usages: [client auth]}}
leases.coordination.k8s.io: {spec: {acquireTime: "2026-01-01T00:00:00.000000Z", renewTime: "2026-01-01T00:00:00.120000Z"}}
endpointslices.discovery.k8s.io: {addressType: IPv4}
events.events.k8s.io:
  eventTime: "2026-01-01T00:00:00.000000Z"
  series: {count: 2, lastObservedTime: "2026-01-01T00:00:01.000000Z"}
  type: Normal
  action: A
  reason: R
  reportingController: example.com/c
  reportingInstance: i
flowschemas.flowcontrol.apiserver.k8s.io: {spec: {priorityLevelConfiguration: {name: catch-all}}}
prioritylevelconfigurations.flowcontrol.apiserver.k8s.io: {spec: {type: Limited, limited: {limitResponse: {type: Reject}}}}
ingressclasses.networking.k8s.io: {spec: {controller: example.com/none}}
ingresses.networking.k8s.io: {spec: {defaultBackend: {service: {name: s, port: {number: 80}}}}}
ipaddresses.networking.k8s.io: {metadata: {name: 192.0.2.1}, spec: {parentRef: {resource: things, name: t}}}
networkpolicies.networking.k8s.io: {spec: {ingress: [{from: [{ipBlock: {cidr: 192.0.2.0/24, except: [192.0.2.0/25]}}]}]}}
servicecidrs.networking.k8s.io: {spec: {cidrs: [198.51.100.0/24]}}
runtimeclasses.node.k8s.io: {handler: h}
poddisruptionbudgets.policy: {}
clusterrolebindings.rbac.authorization.k8s.io: *binding
clusterroles.rbac.authorization.k8s.io: {}
rolebindings.rbac.authorization.k8s.io: *binding
roles.rbac.authorization.k8s.io: {}
deviceclasses.resource.k8s.io: {}
resourceclaims.resource.k8s.io: {}
resourceclaimtemplates.resource.k8s.io: {}
resourceslices.resource.k8s.io: {spec: {driver: example.com, allNodes: true, pool: {name: p, resourceSliceCount: 1}}}
priorityclasses.scheduling.k8s.io: {}
csidrivers.storage.k8s.io: {}
csinodes.storage.k8s.io: {}
csistoragecapacities.storage.k8s.io: {storageClassName: s}
storageclasses.storage.k8s.io: {provisioner: example.com/none}
volumeattachments.storage.k8s.io: {spec: {attacher: a, nodeName: node, source: {persistentVolumeName: v}}}
volumeattributesclasses.storage.k8s.io: {driverName: example.com, parameters: {a: b}}
