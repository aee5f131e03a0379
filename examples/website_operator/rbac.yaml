apiVersion: v1
kind: ServiceAccount
metadata:
  name: website-operator
  namespace: website-operator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: website-operator
rules:
  # The informer lists and watches. The finalizer is patched on and off, after a get if the copy was stale.
  - apiGroups: [example.com]
    resources: [websites]
    verbs: [list, watch, get, patch]
  - apiGroups: [example.com]
    resources: [websites/status]
    verbs: [patch]
  # For ensure(), on clusters that run the admission plugin OwnerReferencesPermissionEnforcement.
  - apiGroups: [example.com]
    resources: [websites/finalizers]
    verbs: [update]
  # The children. Only the directory's entries are ever deleted by the operator, as the Role below allows.
  - apiGroups: [""]
    resources: [configmaps, services]
    verbs: [list, watch, get, create, patch]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list, watch, get, create, patch]
  # For the Events about a Website whose reconcile keeps failing.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: website-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: website-operator}
subjects:
  - {kind: ServiceAccount, name: website-operator, namespace: website-operator}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: website-operator
  namespace: website-operator
rules:
  # The directory's entries.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [delete]
  # RBAC cannot limit a create by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [website-operator]
    verbs: [get, update, list, watch]
  # Only for --shards, whose Leases have names that cannot be known beforehand.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, update, list, watch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: website-operator
  namespace: website-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: website-operator}
subjects:
  - {kind: ServiceAccount, name: website-operator, namespace: website-operator}
