{{- if not .Values.token.existingSecret }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace (include "paramserver.secret" .) }}
{{- /* Even an empty list has a kind, so nothing at all means that there is no cluster to ask. */}}
{{- if not (or $existing (lookup "v1" "Secret" .Release.Namespace "")) }}
{{- fail (printf "without a cluster to ask, as under `helm template` or Argo CD, each render would make a new token. Make one with `kubectl -n %s create secret generic %s-token --from-literal=token=$(openssl rand -hex 16)`, and set token.existingSecret to that name" .Release.Namespace (include "paramserver.name" .)) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "paramserver.secret" . }}
  labels: {{- include "paramserver.labels" . | nindent 4 }}
data:
  {{- range list "token" "read-token" }}
  {{ . }}: {{ dig "data" . (randAlphaNum 32 | b64enc) $existing | quote }}
  {{- end }}
{{- end }}
