# All that deployments need, in each namespace of --deployment-namespaces. Without the second rule, only the last lines
# of a failed replica's log can be shown.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: corral-deployments
  namespace: llm
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, create, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: corral-deployments
  namespace: llm
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: corral-deployments
subjects:
  - kind: ServiceAccount
    name: corral
    namespace: corral
