{{/* Short enough for a suffix, and for the label that a StatefulSet makes of its name. */}}
{{- define "rackward.name" -}}
{{- (contains "rackward" .Release.Name | ternary .Release.Name (printf "%s-rackward" .Release.Name)) | trunc 46 | trimSuffix "-" -}}
{{- end }}

{{/* For objects outside any namespace, which two releases of one name would otherwise share. */}}
{{- define "rackward.globalName" -}}
{{ include "rackward.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{- define "rackward.selector" -}}
app.kubernetes.io/name: rackward
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "rackward.labels" -}}
{{ include "rackward.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Not empty if any pool enforces. */}}
{{- define "rackward.enforces" -}}
{{- if eq .Values.mode "enforce" }}yes{{ end }}
{{- range .Values.pools }}{{ if eq (.mode | default "") "enforce" }}yes{{ end }}{{ end }}
{{- end }}

{{/* The PodTemplate of the site's test, if it has one. `--reuse-values` may leave the whole table out. */}}
{{- define "rackward.testTemplate" -}}
{{- if (.Values.validation).enabled }}{{ include "rackward.name" . }}-test{{ end }}
{{- end }}
