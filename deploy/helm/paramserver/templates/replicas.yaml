{{- /* With --reuse-values, a release from an earlier chart has only the values that are set now. */}}
{{- $replicas := .Values.replicas | default dict }}
{{- if $replicas.count }}
{{- $name := print (include "paramserver.name" .) "-replicas" }}
{{- $secret := include "paramserver.secret" . }}
{{- $key := $replicas.tokenKey | default "read-token" }}
{{- if .Values.token.existingSecret }}
{{- with lookup "v1" "Secret" .Release.Namespace $secret }}
{{- if not (hasKey (.data | default dict) $key) }}
{{- fail (printf "replicas need the key %s in the Secret %s. Add it and restart the servers; or, to give replicas the token that may write, set replicas.tokenKey=token" $key $secret) }}
{{- end }}
{{- end }}
{{- end }}
# The URL for callers that only read.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "paramserver.replicaLabels" . | nindent 4 }}
spec:
  selector: {{- include "paramserver.replicaSelector" . | nindent 4 }}
  ports:
    - {name: {{ include "paramserver.scheme" . }}, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "paramserver.replicaLabels" . | nindent 4 }}
spec:
  replicas: {{ int $replicas.count }}
  # An old replica serves until its successor has caught up, however long the servers are down.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "paramserver.replicaSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "paramserver.replicaLabels" . | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "paramserver.pod" . | nindent 6 }}
      nodeSelector: {{- toYaml ($replicas.nodeSelector | default dict) | nindent 8 }}
      tolerations: {{- toYaml ($replicas.tolerations | default list) | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "paramserver.replicaSelector" . | nindent 14 }}
      containers:
        - name: replica
          {{- include "paramserver.container" . | nindent 10 }}
          args: {{ prepend ($replicas.extraArgs | default list) "serve" | toJson }}
          env:
            # A server's own name, since a certificate for the servers is sure to have it.
            - name: PARAMSERVER_FOLLOW
              value: {{ include "paramserver.peers" . | splitList "," | first | splitList "+" | first | quote }}
            {{- with $replicas.tables }}
            - {name: PARAMSERVER_FOLLOW_TABLES, value: {{ join "," . | quote }}}
            {{- end }}
            {{- with $replicas.dtype }}
            - {name: PARAMSERVER_FOLLOW_DTYPE, value: {{ quote . }}}
            {{- end }}
            {{- range list "PARAMSERVER_FOLLOW_TOKEN" "PARAMSERVER_TOKEN" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef: {name: {{ $secret }}, key: {{ quote $key }}}
            {{- end }}
            {{- include "paramserver.tlsVariables" . | indent 12 }}
            - {name: NUMBA_CACHE_DIR, value: /tmp/numba}
            {{- with $replicas.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          resources: {{- toYaml ($replicas.resources | default .Values.resources) | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if (.Values.tls).existingSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with (.Values.tls).existingSecret }}
        - name: tls
          secret: {secretName: {{ . | quote }}, defaultMode: 0440}
        {{- end }}
{{- end }}
