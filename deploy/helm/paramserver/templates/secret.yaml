{{- if not .Values.token.existingSecret }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace (include "paramserver.secret" .) }}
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
