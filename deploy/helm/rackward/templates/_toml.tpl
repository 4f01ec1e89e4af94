{{/* One value as inline TOML. Helm reads every number as a float, and its toToml would write 2 as 2.0. */}}
{{- define "rackward.toml" -}}
{{- if kindIs "map" . -}}
{{- $pairs := list -}}
{{- range $key, $value := . -}}
{{- if not (kindIs "invalid" $value) -}}
{{- $pairs = append $pairs (printf "%s = %s" (toJson $key) (include "rackward.toml" $value)) -}}
{{- end -}}
{{- end -}}
{{ printf "{%s}" (join ", " $pairs) }}
{{- else if kindIs "slice" . -}}
{{- $items := list -}}
{{- range . }}{{ $items = append $items (include "rackward.toml" .) }}{{ end -}}
[{{ join ", " $items }}]
{{- else -}}
{{ toJson . }}
{{- end -}}
{{- end }}

{{- define "rackward.config" -}}
{{- $nats := dict "replicas" .Values.nats.replicas "tls_first" .Values.nats.tlsFirst -}}
{{- with .Values.nats.url }}{{ $_ := set $nats "url" . }}{{ end -}}
{{- range $key, $_ := include "rackward.natsFiles" . | fromYaml -}}
{{- $_ := set $nats $key (printf "/etc/rackward-nats/%s" $key) -}}
{{- end -}}
{{- $backend := deepCopy .Values.backend -}}
{{- $_ := set $backend "kind" "kubernetes" -}}
{{- $_ := set $backend "namespace" .Release.Namespace -}}
{{- $_ := set $backend "restart_failed" .Values.restartFailedJobs -}}
{{- $_ := set $backend "admission_check" .Values.admissionCheck.enabled -}}
{{- with .Values.progress -}}
{{- with .namespaces }}{{ $_ := set $backend "progress_namespaces" . }}{{ end -}}
{{- with .evidenceNamespaces }}{{ $_ := set $backend "evidence_namespaces" . }}{{ end -}}
{{- end -}}
{{- with include "rackward.testTemplate" . }}{{ $_ := set $backend "test_template" . }}{{ end -}}
cluster = {{ toJson .Values.cluster }}
mode = {{ toJson .Values.mode }}
{{- if .Values.namesInMetrics }}
names_in_metrics = true
{{- end }}
{{- with .Values.console.url }}
console_url = {{ toJson . }}
{{- end }}
{{- with .Values.notify.endpoints }}
{{- $tables := list }}
{{- range $index, $endpoint := . }}
{{- $tables = append $tables (dict "name" $endpoint.key "url_env" (printf "NOTIFY_URL_%d" $index) "on" $endpoint.kinds) }}
{{- end }}
notify = {{ include "rackward.toml" $tables }}
{{- end }}
nats = {{ include "rackward.toml" $nats }}
backend = {{ include "rackward.toml" $backend }}
{{- if include "rackward.testTemplate" . }}
validation = {{ include "rackward.toml" (omit .Values.validation "enabled" "pod") }}
{{- end }}
{{- range $key := list "policy" "pools" "classes" "rules" }}
{{- with get $.Values $key }}
{{ $key }} = {{ include "rackward.toml" . }}
{{- end }}
{{- end }}
{{- end }}
