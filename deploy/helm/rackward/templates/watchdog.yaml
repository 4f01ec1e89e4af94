{{- define "rackward.watchdogEverywhere" -}}
{{ include "rackward.readRules" . }}
{{- if .Values.admissionCheck.enabled }}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads/status], verbs: [patch]}
{{- end }}
{{- if include "rackward.enforces" . }}
- {apiGroups: [""], resources: [nodes, pods, pods/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [patch]}
{{ include "rackward.guardRule" "delete" }}
{{- end }}
{{- end }}

{{- define "rackward.watchdogAtHome" -}}
- {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
{{- if include "rackward.enforces" . }}
- {apiGroups: [""], resources: [configmaps], resourceNames: [rackward-guard], verbs: [patch]}
{{- if include "rackward.testTemplate" . }}
- {apiGroups: [""], resources: [pods], verbs: [delete]}
{{- end }}
{{- end }}
{{- end }}

{{- if and .Values.watchdog.enabled (or (include "rackward.enforces" .) .Values.admissionCheck.enabled) }}
{{- $atHome := include "rackward.watchdogAtHome" . }}
{{- $args := list "watchdog" "--every" (toString .Values.watchdog.every) }}
{{- if .Values.watchdog.ungate }}{{ $args = append $args "--ungate" }}{{ end }}
{{- if not (include "rackward.enforces" .) }}{{ $args = append $args "--only-kueue" }}{{ end }}
{{- include "rackward.account" (dict "root" . "suffix" "-watchdog" "everywhere" (include "rackward.watchdogEverywhere" .) "atHome" $atHome) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "rackward.name" . }}-watchdog
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "rackward.selector" . | nindent 6 }}
      app.kubernetes.io/component: watchdog
  template:
    metadata:
      labels:
        {{- include "rackward.labels" . | nindent 8 }}
        app.kubernetes.io/component: watchdog
      annotations:
        checksum/config: {{ include "rackward.config" . | sha256sum | quote }}
    spec:
      serviceAccountName: {{ include "rackward.name" . }}-watchdog
      {{- include "rackward.pod" . | nindent 6 }}
      {{- include "rackward.volumes" (dict "root" . "nats" false) | nindent 6 }}
      containers:
        - {{ include "rackward.container" (dict "root" . "name" "watchdog" "nats" false "args" $args "resources" .Values.watchdog.resources) | indent 10 | trim }}
{{- end }}
