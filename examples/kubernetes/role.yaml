# All that sandctl needs, in one namespace.
apiVersion: v1
kind: ServiceAccount
metadata: {name: sandctl}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: sandctl}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, create, delete]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, list, create, update, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: sandctl}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sandctl}
subjects: [{kind: ServiceAccount, name: sandctl}]
