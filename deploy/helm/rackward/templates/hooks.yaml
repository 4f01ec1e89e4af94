{{/* A Job that runs `steps` in turn. It takes `root`, `name`, `when`, `tries` and `steps`. */}}
{{- define "rackward.hook" }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "rackward.name" .root }}-{{ .name }}
  namespace: {{ quote .root.Release.Namespace }}
  labels: {{- include "rackward.labels" .root | nindent 4 }}
  annotations:
    helm.sh/hook: {{ .when }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: {{ sub .tries 1 }}
  template:
    metadata:
      labels:
        {{- include "rackward.labels" .root | nindent 8 }}
        app.kubernetes.io/component: hook
    spec:
      restartPolicy: Never
      serviceAccountName: {{ include "rackward.name" .root }}
      {{- include "rackward.pod" .root | nindent 6 }}
      {{- include "rackward.volumes" (dict "root" .root "nats" true "early" (eq .when "pre-upgrade")) | nindent 6 }}
      {{- range $field, $steps := dict "initContainers" (initial .steps) "containers" (list (last .steps)) }}
      {{- if $steps }}
      {{ $field }}:
        {{- range $steps }}
        - {{ include "rackward.container" (dict "root" $.root "name" (first .) "nats" true "args" .) | indent 10 | trim }}
        {{- end }}
      {{- end }}
      {{- end }}
{{- end }}

{{- /* The config only seeds an empty log, so an upgrade has to apply it. */}}
{{- $after := list (list "policy" "apply" "/etc/rackward/rackward.toml" "--reason" "helm upgrade") }}

{{- if include "rackward.enforces" . }}
{{- include "rackward.hook" (dict "root" . "name" "release" "when" "pre-delete" "tries" 2 "steps" (list (list "release" "--reason" "helm uninstall"))) }}
{{- else if .Release.IsUpgrade }}
{{- $installed := lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" (include "rackward.globalName" .) }}
{{- $writes := false }}
{{- range $installed.rules }}{{ if and (has "patch" .verbs) (has "nodes" .resources) }}{{ $writes = true }}{{ end }}{{ end }}
{{- if $writes }}
{{- /* This upgrade takes away the rights that a release needs. A release also pauses, which would end the advice. */}}
{{- include "rackward.hook" (dict "root" . "name" "release" "when" "pre-upgrade" "tries" 2 "steps" (list (list "release" "--reason" "helm upgrade to observe"))) }}
{{- $after = append $after (list "resume" "--reason" "helm upgrade to observe") }}
{{- end }}
{{- end }}

{{- include "rackward.hook" (dict "root" . "name" "apply" "when" "post-upgrade,post-rollback" "tries" 5 "steps" $after) }}
