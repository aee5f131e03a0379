apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: job-launcher
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: job-launcher-jobs}
subjects:
  - {kind: ServiceAccount, name: job-launcher, namespace: job-launcher}
