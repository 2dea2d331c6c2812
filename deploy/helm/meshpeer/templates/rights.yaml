{{- $name := .Release.Name }}
{{- $wide := printf "%s-%s" .Release.Namespace $name }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Values.jobsNamespace }}
  labels:
    pod-security.kubernetes.io/enforce: {{ dig "kubernetes" "user_namespace" false .Values.settings | ternary "baseline" "restricted" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
---
# What is free on a node can be told only from the requests of all its pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $wide }}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $wide }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $wide }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Values.jobsNamespace }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, patch, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}  # pods' TLS keys, and buyers' registry logins
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ .Values.jobsNamespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
