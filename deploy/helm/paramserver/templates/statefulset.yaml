{{- $name := include "paramserver.name" . }}
{{- $tls := .Values.tls | default dict }}
{{- $paired := not (empty (.Values.standbys).enabled) }}
{{- $single := lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- $firstPair := lookup "apps/v1" "StatefulSet" .Release.Namespace (print $name "-0") }}
{{- if eq .Release.Name (dig "metadata" "labels" "app.kubernetes.io/instance" "" (ternary $single $firstPair $paired)) }}
{{- fail "changing standbys.enabled would start the servers on new, empty volumes. Save a checkpoint, and install a new release with restore=NAME" }}
{{- end }}
{{- $running := ternary $firstPair $single $paired }}
{{- $before := dig "metadata" "annotations" "paramserver/servers" (toString .Values.servers) $running }}
{{- if ne $before (toString .Values.servers) }}
{{- fail (printf "the data volumes belong to %s servers. To reshard, save a checkpoint, and install a new release with restore=NAME" $before) }}
{{- end }}
{{- if and .Values.checkpoints.url .Values.checkpoints.existingClaim }}
{{- fail "give either checkpoints.url or checkpoints.existingClaim" }}
{{- end }}
{{- with .Values.checkpoints }}
{{- if and (or .every .keep) (not (or .url .existingClaim)) (or $paired (gt (int $.Values.servers) 1)) }}
{{- fail "checkpoints.every and checkpoints.keep need checkpoints.url or checkpoints.existingClaim" }}
{{- end }}
{{- end }}
{{- if and $paired (gt (len (printf "%s-%d" $name (sub (int .Values.servers) 1))) 52) }}
{{- fail (printf "with standbys, %s and a rank must fit in 52 characters; choose a shorter release name" $name) }}
{{- end }}
{{- /* A StatefulSet replaces one pod at a time, and waits until it is ready. So with one for each
pair, an upgrade stops a copy only once the other is in step again. */}}
{{- range $rank := until (ternary (int .Values.servers) 1 $paired) }}
{{- with $ }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}{{ if $paired }}-{{ $rank }}{{ end }}
  labels: {{- include "paramserver.labels" . | nindent 4 }}
  annotations:
    paramserver/servers: {{ .Values.servers | quote }}
spec:
  replicas: {{ ternary 2 .Values.servers $paired }}
  serviceName: {{ $name }}-peers
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "paramserver.selector" . | nindent 6 }}
      {{- if $paired }}
      paramserver/rank: {{ quote $rank }}
      {{- end }}
  template:
    metadata:
      labels: {{- include "paramserver.labels" . | nindent 8 }}
        {{- if $paired }}
        paramserver/rank: {{ quote $rank }}
        {{- end }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      {{- with include "paramserver.account" . }}
      serviceAccountName: {{ . | quote }}
      {{- end }}
      automountServiceAccountToken: {{ $paired }}
      {{- include "paramserver.pod" . | nindent 6 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      {{- with and $paired (dig "topologyKey" "kubernetes.io/hostname" (.Values.standbys | default dict)) }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: {{ quote . }}
              labelSelector:
                matchLabels: {{- include "paramserver.selector" $ | nindent 18 }}
                  paramserver/rank: {{ quote $rank }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "paramserver.selector" . | nindent 14 }}
      containers:
        - name: server
          {{- include "paramserver.container" . | nindent 10 }}
          args: {{ prepend .Values.extraArgs "serve" | toJson }}
          env:
            - name: PARAMSERVER_PEERS
              value: {{ include "paramserver.peers" . | quote }}
            {{- if $paired }}
            - {name: PARAMSERVER_COORDINATOR, value: "kubernetes://{{ .Release.Namespace }}/{{ $name }}"}
            - {name: PARAMSERVER_RANK, value: {{ quote $rank }}}
            {{- end }}
            - name: {{ ternary "PARAMSERVER_COPY" "PARAMSERVER_RANK" $paired }}
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - name: PARAMSERVER_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "paramserver.secret" . }}, key: token}
            - name: PARAMSERVER_READ_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "paramserver.secret" . }}, key: read-token, optional: true}
            - {name: PARAMSERVER_DATA_DIR, value: /data/server}
            - name: PARAMSERVER_CHECKPOINT_DIR
              value: {{ .Values.checkpoints.existingClaim | empty | ternary .Values.checkpoints.url "/checkpoints" | quote }}
            {{- with .Values.checkpoints.every }}
            - {name: PARAMSERVER_CHECKPOINT_EVERY, value: {{ quote . }}}
            {{- end }}
            {{- with .Values.checkpoints.fullEvery }}
            - {name: PARAMSERVER_FULL_EVERY, value: {{ int . | quote }}}
            {{- end }}
            {{- with .Values.checkpoints.keep }}
            - {name: PARAMSERVER_KEEP_CHECKPOINTS, value: {{ int . | quote }}}
            {{- end }}
            - {name: PARAMSERVER_RESTORE, value: {{ .Values.restore | quote }}}
            {{- include "paramserver.tlsVariables" . | indent 12 }}
            # The root file system is read-only, and on the volume the cache outlasts a restart.
            - {name: NUMBA_CACHE_DIR, value: /data/numba}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          envFrom: {{- toYaml .Values.envFrom | nindent 12 }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- if $tls.existingSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if .Values.checkpoints.existingClaim }}
            - {name: checkpoints, mountPath: /checkpoints}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with $tls.existingSecret }}
        - name: tls
          secret: {secretName: {{ . | quote }}, defaultMode: 0440}
        {{- end }}
        {{- with .Values.checkpoints.existingClaim }}
        - name: checkpoints
          persistentVolumeClaim: {claimName: {{ . | quote }}}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.data.storageClassName }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.data.size | quote }}}
{{- end }}
{{- end }}
