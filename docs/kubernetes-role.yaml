# All that `launcher --provider=kubernetes` needs, in one namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: launcher
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, list, patch, delete]}
  - {apiGroups: [""], resources: [services], verbs: [create, list, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, patch]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create]}
