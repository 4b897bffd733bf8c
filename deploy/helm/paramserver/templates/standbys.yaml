{{- if (.Values.standbys).enabled }}
{{- $name := include "paramserver.name" . }}
{{- $ranks := until (include "paramserver.ranks" . | int) }}
{{- if not .Values.serviceAccountName }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "paramserver.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- include "paramserver.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, patch]
    resourceNames:
      {{- range $ranks }}
      - {{ $name }}-{{ . }}
      {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "paramserver.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "paramserver.account" . | quote }}
    namespace: {{ .Release.Namespace | quote }}
{{- range $rank := $ranks }}
---
# The servers keep the rank's record in an annotation. Nothing here may name that annotation, or
# differ between versions, so that an upgrade leaves the Lease alone.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {{ $name }}-{{ $rank }}
  labels: {{- include "paramserver.selector" $ | nindent 4 }}
---
# A standby is ready only when in step, so this also protects a primary whose standby is behind.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-{{ $rank }}
  labels: {{- include "paramserver.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "paramserver.selector" $ | nindent 6 }}
      paramserver/rank: {{ quote $rank }}
{{- end }}
{{- end }}
