apiVersion: v1
kind: Namespace
metadata:
  name: job-launcher
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: job-launcher
  namespace: job-launcher
---
# Across the cluster, it may only see which namespaces there are.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: job-launcher-namespaces
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: job-launcher-namespaces
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: job-launcher-namespaces}
subjects:
  - {kind: ServiceAccount, name: job-launcher, namespace: job-launcher}
---
# Each tenant grants this in its own namespace, with tenant.yaml.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: job-launcher-jobs
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, list, watch]
