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
{{- $ranks := include "paramserver.ranks" . | int }}
{{- $sparesBefore := dig "metadata" "annotations" "paramserver/spares" "0" $running }}
{{- $changes := or (ne $before (toString .Values.servers)) (lt (int .Values.spares) (int $sparesBefore)) }}
{{- if and $changes (ne (int .Values.resizedTo) (int .Values.servers)) }}
{{- fail (printf "the release has %s servers and %s spares. Run `paramserver resize` first, with spares=N for any new servers. Once the cluster has %d, confirm that with resizedTo=%[3]d" $before $sparesBefore (int .Values.servers)) }}
{{- end }}
{{- if and .Values.checkpoints.url .Values.checkpoints.existingClaim }}
{{- fail "give either checkpoints.url or checkpoints.existingClaim" }}
{{- end }}
{{- with .Values.checkpoints }}
{{- if and (or .every .keep) (not (or .url .existingClaim)) (or $paired (gt $ranks 1)) }}
{{- fail "checkpoints.every and checkpoints.keep need checkpoints.url or checkpoints.existingClaim" }}
{{- end }}
{{- end }}
{{- if and $paired (gt (len (printf "%s-%d" $name (sub $ranks 1))) 52) }}
{{- fail (printf "with standbys, %s and a rank must fit in 52 characters; choose a shorter release name" $name) }}
{{- end }}
{{- /* A StatefulSet replaces one pod at a time, and waits until it is ready. So with one for each
pair, an upgrade stops a copy only once the other is in step again. */}}
{{- range $rank := until (ternary $ranks 1 $paired) }}
{{- with $ }}
{{- $isSpare := ge $rank (int .Values.servers) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}{{ if $paired }}-{{ $rank }}{{ end }}
  labels: {{- include "paramserver.labels" . | nindent 4 }}
  annotations:
    paramserver/servers: {{ .Values.servers | quote }}
    paramserver/spares: {{ int .Values.spares | quote }}
spec:
  replicas: {{ ternary 2 $ranks $paired }}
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
              value: {{ include (ternary "paramserver.peersWithSpares" "paramserver.peers" $isSpare) . | quote }}
            {{- if $isSpare }}
            - {name: PARAMSERVER_SPARE, value: "true"}
            {{- else if not $paired }}
            # So spares need no other template, and adding them restarts no server.
            - {name: PARAMSERVER_SPARE_IF_UNLISTED, value: "true"}
            {{- end }}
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
            - {name: PARAMSERVER_RESTORE, value: {{ ternary "" .Values.restore $isSpare | quote }}}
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
