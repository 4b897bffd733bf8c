{{/* A StatefulSet's name must leave room for its pods' suffixes. */}}
{{- define "paramserver.name" -}}
{{- $suffix := contains .Chart.Name .Release.Name | ternary "" (print "-" .Chart.Name) -}}
{{- print .Release.Name $suffix | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "paramserver.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "paramserver.labels" -}}
{{ include "paramserver.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Another name, and not one more label: an installed StatefulSet's selector cannot change, and
neither it nor the servers' Services may match a replica. */}}
{{- define "paramserver.replicaSelector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}-replica
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "paramserver.replicaLabels" -}}
{{- merge (include "paramserver.replicaSelector" . | fromYaml) (include "paramserver.labels" . | fromYaml) | toYaml -}}
{{- end -}}

{{- define "paramserver.secret" -}}
{{- .Values.token.existingSecret | default (include "paramserver.name" .) -}}
{{- end -}}

{{/* With --reuse-values, a release from an earlier chart has no `tls` at all. */}}
{{- define "paramserver.scheme" -}}
{{- (.Values.tls).existingSecret | empty | ternary "http" "https" -}}
{{- end -}}

{{/* How many ranks have pods. */}}
{{- define "paramserver.ranks" -}}
{{- add (int .Values.servers) (int .Values.spares) -}}
{{- end -}}

{{/* The list that a resize needs to add the spares. */}}
{{- define "paramserver.peersWithSpares" -}}
{{- $values := set (deepCopy .Values) "servers" (include "paramserver.ranks" .) -}}
{{- include "paramserver.peers" (dict "Values" $values "Chart" .Chart "Release" .Release) -}}
{{- end -}}

{{/* With standbys, a rank is the StatefulSet NAME-RANK, and its copies are that one's two pods. */}}
{{- define "paramserver.peers" -}}
{{- $name := include "paramserver.name" . -}}
{{- $scheme := include "paramserver.scheme" . -}}
{{- $domain := printf "%s-peers.%s.svc.%s" $name .Release.Namespace .Values.clusterDomain -}}
{{- range $rank := until (int .Values.servers) -}}
{{- if $rank }},{{ end -}}
{{- if ($.Values.standbys).enabled -}}
{{ $scheme }}://{{ $name }}-{{ $rank }}-0.{{ $domain }}:8000+{{ $scheme }}://{{ $name }}-{{ $rank }}-1.{{ $domain }}:8000
{{- else -}}
{{ $scheme }}://{{ $name }}-{{ $rank }}.{{ $domain }}:8000
{{- end -}}
{{- end -}}
{{- end -}}

{{/* Empty for the namespace's default account. */}}
{{- define "paramserver.account" -}}
{{- .Values.serviceAccountName | default ((.Values.standbys).enabled | empty | ternary "" (include "paramserver.name" .)) -}}
{{- end -}}
