{{- /* It takes `root` and `own`. The site's labels win, since its Prometheus selects by them. */}}
{{- define "rackward.monitoringMeta" -}}
name: {{ include "rackward.name" .root }}
namespace: {{ quote .root.Release.Namespace }}
labels: {{ merge (dict) (.own.labels | default dict) (include "rackward.labels" .root | fromYaml) | toJson }}
{{- end }}

{{- /* `--reuse-values` may leave either table out. */}}
{{- if (.Values.podMonitor).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "rackward.monitoringMeta" (dict "root" . "own" .Values.podMonitor) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "rackward.selector" . | nindent 6 }}
      app.kubernetes.io/component: controller
  podMetricsEndpoints:
    - port: http
      path: /metrics
      # The alerts go by Rackward's own label `cluster`, which a target's label of that name would rename.
      honorLabels: true
      {{- with .Values.podMonitor.interval }}
      interval: {{ quote . }}
      {{- end }}
{{- end }}
{{- if (.Values.prometheusRule).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "rackward.monitoringMeta" (dict "root" . "own" .Values.prometheusRule) | nindent 2 }}
spec: {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
