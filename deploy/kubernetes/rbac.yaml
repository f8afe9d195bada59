# All that discovery needs. To watch every namespace, make these a ClusterRole and a ClusterRoleBinding.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: corral
  namespace: corral
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: corral-discovery
  namespace: corral
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: corral-discovery
  namespace: corral
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: corral-discovery
subjects:
  - kind: ServiceAccount
    name: corral
    namespace: corral
