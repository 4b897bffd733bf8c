{{/* What the pods of servers and of replicas have in common. */}}

{{- define "paramserver.pod" -}}
# A Service named paramserver would otherwise set PARAMSERVER_PORT to a tcp:// address.
enableServiceLinks: false
terminationGracePeriodSeconds: 60
imagePullSecrets: {{- toYaml .Values.image.pullSecrets | nindent 2 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{- define "paramserver.container" -}}
{{- $scheme := include "paramserver.scheme" . | upper -}}
image: {{ printf "%s:%s" (required "set image.repository to where you pushed the image" .Values.image.repository) (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
ports:
  - {name: http, containerPort: 8000}
# /healthz answers during recovery, so a long one is not cut short.
startupProbe:
  httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  failureThreshold: 90
livenessProbe:
  httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
  timeoutSeconds: 5
  failureThreshold: 6
# A spare refuses calls, so it must stay out of the callers' Service.
readinessProbe:
  httpGet: {path: "/readyz?spare=false", port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 5
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{- define "paramserver.tlsVariables" -}}
{{- $tls := .Values.tls | default dict }}
{{- if $tls.existingSecret }}
- {name: PARAMSERVER_TLS_CERT, value: /tls/tls.crt}
- {name: PARAMSERVER_TLS_KEY, value: /tls/tls.key}
{{- with dig "caKey" "ca.crt" $tls }}
- {name: PARAMSERVER_TLS_CA, value: {{ print "/tls/" . | quote }}}
{{- end }}
{{- end }}
{{- end -}}
