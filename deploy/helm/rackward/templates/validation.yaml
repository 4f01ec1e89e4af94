{{- if include "rackward.testTemplate" . }}
{{- $pod := .Values.validation.pod | default dict }}
{{- if not (and $pod.image .Values.validation.command ($pod.resources | default $pod.resourceClaims)) }}
{{- fail "validation.enabled needs validation.command, validation.pod.image, and the GPUs in validation.pod.resources." }}
{{- end }}
{{- $class := printf "%s-test" (include "rackward.globalName" .) }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ $class }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
description: Rackward's test of a node, which gives way to any ordinary pod.
value: -1
preemptionPolicy: Never
---
apiVersion: v1
kind: PodTemplate
metadata:
  name: {{ include "rackward.testTemplate" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "rackward.labels" . | nindent 4 }}
template:
  metadata:
    {{- /* Not the chart's selector, which would let the pod through to NATS. */}}
    labels: {app.kubernetes.io/part-of: rackward, app.kubernetes.io/component: test}
    annotations: {{ $pod.annotations | default dict | toJson }}
  spec:
    restartPolicy: Never
    automountServiceAccountToken: false
    enableServiceLinks: false
    priorityClassName: {{ $class }}
    {{- with .Values.imagePullSecrets }}
    imagePullSecrets: {{ toJson . }}
    {{- end }}
    {{- range $key := list "tolerations" "volumes" "resourceClaims" "runtimeClassName" "hostNetwork" }}
    {{- with get $pod $key }}
    {{ $key }}: {{ toJson . }}
    {{- end }}
    {{- end }}
    containers:
      - name: test
        image: {{ quote $pod.image }}
        {{- range $key := list "resources" "env" "volumeMounts" "securityContext" }}
        {{- with get $pod $key }}
        {{ $key }}: {{ toJson . }}
        {{- end }}
        {{- end }}
{{- end }}
